//! Small random models that between them reach every kernel.

use gguf::Format;

use super::script::Script;
use crate::synthetic::{self, SMALL};
use crate::{Architecture, Shape};

pub(crate) struct Case {
    pub name: String,
    pub shape: Shape,
    pub formats: Vec<Format>,
    /// Whether the embedding serves as the output matrix too.
    pub tied: bool,
    pub script: Script,
}

const ONE_LAYER: Shape = Shape { layers: 1, ..SMALL };

const NARROW: Shape = Shape {
    width: 128,
    hidden: 128,
    heads: 2,
    kv_heads: 1,
    vocabulary: 64,
    ..ONE_LAYER
};

/// No size fills a tile or a block, and nine queries share a key.
const RAGGED: Shape = Shape {
    width: 96,
    hidden: 160,
    heads: 9,
    kv_heads: 1,
    vocabulary: 333,
    ..ONE_LAYER
};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = format_cases();
    cases.extend(size_cases());
    cases.extend(architecture_cases());
    cases
}

/// Every format with a full batch. Then every packing with the narrower batches, and as experts.
fn format_cases() -> Vec<Case> {
    use Format::*;

    let short_rows = Shape {
        hidden: 256,
        heads: 4,
        kv_heads: 1,
        vocabulary: 100,
        ..ONE_LAYER
    };
    let mut cases = Vec::new();
    for format in Format::ALL {
        cases.push(Case::new(format.name(), short_rows, &[format], 40));
    }

    let two_experts = Shape {
        architecture: Architecture::Qwen3Moe,
        experts: 2,
        used_experts: 2,
        ..short_rows
    };
    for format in [Q4_0, Q4_1, Q4_K, Q5_K, Q6_K, Q8_0, F16] {
        let name = format!("experts in {format}");
        cases.push(Case::new(&name, two_experts, &[format], 20).with_companions(6));
    }
    cases.push(Case::new("mixed formats", SMALL, &[Q6_K, Q4_K, Q4_K, Q5_0], 5).tied());
    cases
}

fn size_cases() -> Vec<Case> {
    use Format::*;

    let long_rows = Shape {
        hidden: 4352,
        ..NARROW
    };
    let wide_stream = Shape {
        width: 4224,
        hidden: 32,
        heads: 1,
        vocabulary: 32,
        ..NARROW
    };
    let large_vocabulary = Shape {
        vocabulary: 40_000,
        ..NARROW
    };
    let large_heads = Shape {
        head_size: 128,
        ..NARROW
    };
    let unshared_heads = Shape {
        kv_heads: 2,
        ..large_heads
    };

    vec![
        Case::new("ragged sizes", RAGGED, &[F16], 70)
            .tied()
            .with_companions(3),
        Case::new("ragged sizes in Q4_0", RAGGED, &[Q4_0], 5),
        Case::new("long rows", long_rows, &[Q4_0], 2),
        Case::new("a wide stream", wide_stream, &[Q4_0], 2),
        Case::new("a large vocabulary", large_vocabulary, &[Q8_0], 1).tied(),
        Case::new("heads of 128, unshared", unshared_heads, &[F16], 150),
        Case::new("attention that starts to split", NARROW, &[F16], 446),
        Case::new("a long context, heads of 128", large_heads, &[F16], 700).with_companions(2),
        Case::new("many sequences", NARROW, &[F16], 40).with_companions(34),
    ]
}

fn architecture_cases() -> Vec<Case> {
    use Architecture::*;

    let like = |architecture, shape| Shape {
        architecture,
        ..shape
    };
    let gemma = Shape {
        layers: 2,
        head_size: 256,
        ..like(Gemma3, NARROW)
    };
    let qwen3 = Shape {
        head_size: 128,
        ..like(Qwen3, NARROW)
    };
    let many_experts = Shape {
        hidden: 32,
        experts: 130,
        used_experts: 8,
        ..like(Qwen3Moe, NARROW)
    };
    let granite = Shape {
        width: 96,
        hidden: 160,
        ..synthetic::small(GraniteMoe)
    };

    let models = [
        (like(Qwen2, RAGGED), 20),
        (qwen3, 20),
        (gemma, 450),
        (many_experts, 3),
        (granite, 50),
    ];
    let case = |(shape, prompt_length): (Shape, usize)| {
        let name = shape.architecture.name();
        Case::new(name, shape, &[Format::F16], prompt_length).with_companions(3)
    };
    models.map(case).into()
}

impl Case {
    fn new(name: &str, shape: Shape, formats: &[Format], prompt_length: usize) -> Self {
        Self {
            name: name.into(),
            shape,
            formats: formats.into(),
            tied: false,
            script: Script {
                prompt_length,
                companions: 0,
            },
        }
    }

    fn tied(self) -> Self {
        Self { tied: true, ..self }
    }

    fn with_companions(mut self, companions: usize) -> Self {
        self.script.companions = companions;
        self
    }
}
