//! Models with seeded random weights, for the self-test and for tests.

use gguf::{Format, Gguf, Tensor, Value, Writer};
use half::{bf16, f16};

use crate::weights::{Expected, Layer};
use crate::{Architecture, Shape};

/// A small model whose rows are long enough for every format.
pub const SMALL: Shape = Shape {
    architecture: Architecture::Llama,
    layers: 2,
    width: 256,
    hidden: 512,
    experts: 0,
    used_experts: 0,
    heads: 4,
    kv_heads: 2,
    head_size: 64,
    vocabulary: 300,
    trained_context: 4096,
    norm_epsilon: 1e-5,
};

/// The positions that a sliding layer sees. It is short, and ends inside a block of keys.
const WINDOW: u32 = 45;

/// [`SMALL`] in any architecture.
pub fn small(architecture: Architecture) -> Shape {
    let dense = Shape {
        architecture,
        ..SMALL
    };
    if architecture.definition().expert_width_key.is_none() {
        return dense;
    }
    Shape {
        hidden: 256,
        experts: 6,
        used_experts: 2,
        ..dense
    }
}

/// SplitMix64, from a seed.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// From -1 to 1.
    pub fn signed_unit(&mut self) -> f32 {
        let top_24_bits = self.bits() >> 40;
        top_24_bits as f32 / (1 << 23) as f32 - 1.0
    }

    pub fn tokens(&mut self, count: usize, vocabulary: usize) -> Vec<u32> {
        (0..count)
            .map(|_| (self.bits() % vocabulary as u64) as u32)
            .collect()
    }

    /// A matrix that roughly keeps the size of the vectors that it multiplies.
    pub fn matrix(&mut self, format: Format, columns: usize, rows: usize) -> Tensor {
        /// Gives a draw from -1 to 1 a standard deviation of about 1.
        const UNIT_SPREAD: f32 = 1.7;

        let spread = (columns as f32).sqrt().recip();
        let mut bytes = vec![0; format.bytes(columns) * rows];
        for block in bytes.chunks_mut(format.block_bytes()) {
            let draw = self.signed_unit();
            let weight = UNIT_SPREAD * spread * draw;
            match format {
                Format::F32 => block.copy_from_slice(&weight.to_le_bytes()),
                Format::F16 => block.copy_from_slice(&f16::from_f32(weight).to_le_bytes()),
                Format::BF16 => block.copy_from_slice(&bf16::from_f32(weight).to_le_bytes()),
                _ => block.fill_with(|| self.bits() as u8),
            }

            if matches!(format, Format::Q4_K | Format::Q5_K) {
                centre_groups(block);
            }

            // From 0.5 to 1.5, of either sign, so that no block's weights vanish.
            let variation = draw + 0.5f32.copysign(draw);
            for &(at, factor) in block_factors(format) {
                let value = f16::from_f32(factor * spread * variation);
                block[at..at + 2].copy_from_slice(&value.to_le_bytes());
            }
        }
        Tensor::new(format, columns, bytes)
    }

    /// Values from 0.5 to 1.5.
    fn gains(&mut self, count: usize) -> Tensor {
        let bytes = (0..count)
            .flat_map(|_| (1.0 + self.signed_unit() / 2.0).to_le_bytes())
            .collect();
        Tensor::new(Format::F32, count, bytes)
    }
}

/// Gives each group's minimum the top bits of its scale, so that its weights lie around zero as
/// trained ones do. Groups far from zero would add up, and magnify every rounding error.
fn centre_groups(block: &mut [u8]) {
    let (scales, minimums) = block[4..12].split_at_mut(4);
    for (scale, minimum) in scales.iter().zip(minimums) {
        *minimum = (scale & 0xf0) | (*minimum & 0x0f);
    }
}

/// The byte offset of each f16 factor in a block, with a value that centres random quants on 0 and
/// gives them a spread of about 1.
fn block_factors(format: Format) -> &'static [(usize, f32)] {
    match format {
        Format::F32 | Format::F16 | Format::BF16 => &[],
        Format::Q4_0 => &[(0, 0.2)],
        Format::Q4_1 => &[(0, 0.2), (2, -1.5)],
        Format::Q5_0 => &[(0, 0.1)],
        Format::Q5_1 => &[(0, 0.1), (2, -1.55)],
        Format::Q8_0 => &[(0, 0.013)],
        Format::Q4_K => &[(0, 0.004), (2, 0.03)],
        Format::Q5_K => &[(0, 0.002), (2, 0.031)],
        Format::Q6_K => &[(208, 0.0007)],
    }
}

/// A model without a tokenizer, whose matrices take `formats` in turn. A `tied` one has no output
/// matrix.
pub fn model(shape: &Shape, formats: &[Format], tied: bool) -> Writer {
    let mut file = metadata(shape);
    let mut random = Random(1);
    let mut formats = formats.iter().cycle();

    let mut generate = |expected: Expected| {
        let Expected { columns, rows, .. } = expected;
        let name = &expected.name;
        let tensor = if rows == 1 {
            random.gains(columns)
        } else if name.contains("ffn_gate_inp") {
            random.matrix(Format::F32, columns, rows)
        } else {
            let format = *formats.next().expect("at least one format");
            random.matrix(format, columns, rows)
        };

        let matrices = if name.contains("_exps") {
            shape.experts
        } else {
            1
        };
        file.stack(name, tensor.clone(), matrices);
        tensor
    };

    generate(Expected::weight(
        "token_embd",
        shape.width,
        shape.vocabulary,
    ));
    generate(Expected::weight("output_norm", shape.width, 1));
    if !tied {
        generate(Expected::weight("output", shape.width, shape.vocabulary));
    }
    for index in 0..shape.layers {
        Layer::new(index, shape, &mut |expected| Ok(generate(expected)))
            .expect("every tensor is generated");
    }
    file
}

/// A [`model`], ready to load.
pub(crate) fn file(shape: &Shape, formats: &[Format], tied: bool) -> gguf::Result<Gguf> {
    Gguf::from_bytes(model(shape, formats, tied).to_bytes())
}

fn metadata(shape: &Shape) -> Writer {
    let name = shape.architecture.name();
    let mut file = Writer::default();
    file.set("general.architecture", name);
    file.set("tokenizer.ggml.model", "none");

    let mut dimensions = vec![
        ("block_count", shape.layers),
        ("context_length", shape.trained_context),
        ("embedding_length", shape.width),
        ("feed_forward_length", shape.hidden),
        ("attention.head_count", shape.heads),
        ("attention.head_count_kv", shape.kv_heads),
        ("attention.key_length", shape.head_size),
        ("attention.value_length", shape.head_size),
        ("vocab_size", shape.vocabulary),
    ];
    if let Some(width_key) = shape.architecture.definition().expert_width_key {
        dimensions.extend([
            (width_key, shape.hidden),
            ("expert_count", shape.experts),
            ("expert_used_count", shape.used_experts),
        ]);
    }
    for (key, value) in dimensions {
        file.set(&format!("{name}.{key}"), value as u32);
    }

    let epsilon_key = format!("{name}.attention.layer_norm_rms_epsilon");
    file.set(&epsilon_key, shape.norm_epsilon);
    for (key, value) in settings(shape.architecture) {
        file.set(&format!("{name}.{key}"), value);
    }
    file
}

/// Values that make each of the architecture's features matter in a small model.
fn settings(architecture: Architecture) -> Vec<(&'static str, Value)> {
    match architecture {
        Architecture::Gemma3 => vec![
            ("attention.sliding_window", WINDOW.into()),
            ("attention.sliding_window_pattern", 2u32.into()),
            ("rope.freq_base", 1_000_000.0.into()),
            ("rope.scaling.type", "linear".into()),
            ("rope.scaling.factor", 8.0.into()),
        ],
        Architecture::GraniteMoe => vec![
            ("embedding_scale", 12.0.into()),
            ("attention.scale", 0.2.into()),
            ("residual_scale", 0.6.into()),
            ("logit_scale", 1.5.into()),
        ],
        _ => Vec::new(),
    }
}
