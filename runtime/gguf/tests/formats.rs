use gguf::Format;

/// 1,024 weights of seeded random bytes, with one exponent bit cleared wherever a format keeps a float.
fn random_blocks(format: Format) -> Vec<u8> {
    let mut state = 1u32;
    let byte = |index: usize| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
            & if matches!(index % format.block_bytes(), 1 | 3 | 209) {
                0xbf
            } else {
                0xff
            }
    };
    (0..format.bytes(1024)).map(byte).collect()
}

/// The hashes are of what `gguf.quants.dequantize`, from llama.cpp's Python package 0.19.0, makes of the same bytes.
#[test]
fn dequantisation_agrees_with_ggml_bit_for_bit() {
    let expected = [
        (Format::F32, 0xc763_f3b9),
        (Format::F16, 0x30e1_4000),
        (Format::BF16, 0xe1d5_0000),
        (Format::Q4_0, 0x33b6_4800),
        (Format::Q4_1, 0x8caa_1032),
        (Format::Q5_0, 0x5904_c200),
        (Format::Q5_1, 0x5411_c227),
        (Format::Q8_0, 0xcd69_c340),
        (Format::Q4_K, 0xc8ef_594e),
        (Format::Q5_K, 0xbe64_6b17),
        (Format::Q6_K, 0x36f6_6fd8),
    ];
    let hash = |format: Format| {
        let mut weights = [0.0; 1024];
        format.dequantize(&random_blocks(format), &mut weights);
        // Adding zero gives the two zeros one sign.
        (
            format,
            weights.iter().fold(0u32, |hash, x| {
                hash.wrapping_mul(31).wrapping_add((x + 0.0).to_bits())
            }),
        )
    };
    assert_eq!(Format::ALL.map(hash), expected);
}
