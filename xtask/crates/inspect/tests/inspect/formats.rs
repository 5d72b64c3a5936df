//! Writers for the formats that no tool at hand can make.

use std::io::Write;

/// Little-endian numbers, each with its size in bytes.
pub fn fields(fields: &[(u64, usize)]) -> Vec<u8> {
    fields
        .iter()
        .flat_map(|(value, size)| u128::from(*value).to_le_bytes().into_iter().take(*size))
        .collect()
}

fn pad(mut bytes: Vec<u8>, boundary: usize) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(boundary), 0);
    bytes
}

/// A code object with no code: its only section holds the names of sections.
fn code_object(os: u64, abi_version: u64, machine: u64, flags: u64) -> Vec<u8> {
    let ident = fields(&[
        (0x464c_457f, 4),
        (2, 1),
        (1, 1),
        (1, 1),
        (os, 1),
        (abi_version, 8),
    ]);
    let header = fields(&[
        (2, 2),
        (machine, 2),
        (1, 4),
        (0, 16),
        (80, 8),
        (flags, 4),
        (64, 2),
        (56, 4),
        (64, 2),
        (2, 2),
        (1, 2),
    ]);
    let names = fields(&[(1, 4), (3, 4), (0, 16), (64, 8), (11, 8), (0, 8), (1, 16)]);
    [
        ident,
        header,
        pad(b"\0.shstrtab".into(), 16),
        vec![0; 64],
        names,
    ]
    .concat()
}

pub fn cubin(capability: u64) -> Vec<u8> {
    if capability < 100 {
        code_object(0x33, 7, 190, 0x500 | capability)
    } else {
        code_object(0x41, 8, 190, capability << 8)
    }
}

pub fn hsaco(processor: u64) -> Vec<u8> {
    code_object(64, 3, 224, processor)
}

/// One container for each list of names, such as `sm_90a compute_80`.
pub fn fatbins(containers: &[&str]) -> Vec<u8> {
    let entry = |name: &str| {
        let (kind, rest) = name.split_once('_').unwrap();
        let capability = rest.trim_end_matches(['a', 'f']).parse().unwrap();
        let suffix = if rest.ends_with('a') {
            0x10_0000
        } else {
            u64::from(rest.ends_with('f')) * 0x20_0000
        };
        let (kind, payload) = match kind {
            "sm" => (2, cubin(capability)),
            _ => (
                1,
                pad(
                    format!(".version 8.0\n.target sm_{rest}\n.address_size 64\n\0").into(),
                    8,
                ),
            ),
        };
        let start = fields(&[
            (kind, 2),
            (0x101, 2),
            (80, 4),
            (payload.len() as u64, 8),
            (0, 4),
            (64, 4),
            (0x8_0000, 4),
        ]);
        [
            start,
            fields(&[
                (capability, 4),
                (0, 8),
                (0x11 | suffix, 8),
                (0, 16),
                (72, 16),
            ]),
            payload,
        ]
        .concat()
    };
    let container = |names: &&str| {
        let entries: Vec<u8> = names.split_whitespace().flat_map(entry).collect();
        [
            fields(&[(0xba55_ed50, 4), (1, 2), (16, 2), (entries.len() as u64, 8)]),
            entries,
        ]
        .concat()
    };
    containers.iter().flat_map(container).collect()
}

/// An offload bundle for some processors, such as `gfx1100 gfx90a:xnack+`.
pub fn bundle(processors: &str) -> Vec<u8> {
    let devices = processors.split_whitespace().map(|name| {
        (
            format!("hipv4-amdgcn-amd-amdhsa--{name}"),
            hsaco(0x41).len() as u64,
        )
    });
    let entries: Vec<_> = [("host-x86_64-unknown-linux-gnu-".into(), 0)]
        .into_iter()
        .chain(devices)
        .collect();
    let mut bytes = [
        b"__CLANG_OFFLOAD_BUNDLE__".to_vec(),
        fields(&[(entries.len() as u64, 8)]),
    ]
    .concat();
    for (index, (id, size)) in entries.iter().enumerate() {
        bytes.extend(fields(&[
            (4096 * index.max(1) as u64, 8),
            (*size, 8),
            (id.len() as u64, 8),
        ]));
        bytes.extend(id.bytes());
    }
    entries[1..]
        .iter()
        .fold(bytes, |bytes, _| [pad(bytes, 4096), hsaco(0x41)].concat())
}

/// Method 0 is zlib and 1 is zstd.
pub fn compressed(bundle: &[u8], version: u64, method: u64) -> Vec<u8> {
    let payload = if method == 1 {
        zstd::bulk::compress(bundle, 3).unwrap()
    } else {
        let mut encoder =
            flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
        encoder.write_all(bundle).unwrap();
        encoder.finish().unwrap()
    };
    let (packed, unpacked) = (payload.len() as u64, bundle.len() as u64);
    let sizes = match version {
        1 => fields(&[(unpacked, 4)]),
        2 => fields(&[(24 + packed, 4), (unpacked, 4)]),
        _ => fields(&[(32 + packed, 8), (unpacked, 8)]),
    };
    [
        b"CCOB".to_vec(),
        fields(&[(version, 2), (method, 2)]),
        sizes,
        vec![7; 8],
        payload,
    ]
    .concat()
}

/// The contents of a `.hip_fatbin` section.
pub fn on_pages(bundles: &[Vec<u8>]) -> Vec<u8> {
    bundles.iter().fold(Vec::new(), |section, bundle| {
        [pad(section, 4096), bundle.clone(), vec![0]].concat()
    })
}

pub fn kpack_reference(search_path: &str) -> Vec<u8> {
    let path = [&[0xd9, search_path.len() as u8], search_path.as_bytes()].concat();
    [
        b"\x82\xabkernel_name\xa1k\xb2kpack_search_paths\x91".to_vec(),
        path,
    ]
    .concat()
}

pub fn metallib(macos: u64) -> Vec<u8> {
    [
        b"MTLB".to_vec(),
        fields(&[
            (0x8001, 2),
            (2, 2),
            (7, 2),
            (0, 1),
            (0x81, 1),
            (macos, 2),
            (0, 2),
            (24, 8),
        ]),
    ]
    .concat()
}

pub struct MachO<'a> {
    pub is_arm: bool,
    /// A program has none.
    pub install_name: Option<&'a str>,
    pub needed: &'a [&'a str],
    pub rpaths: &'a [&'a str],
    pub macos: u64,
    pub is_signed: bool,
}

impl MachO<'_> {
    pub const PROGRAM: Self = Self {
        is_arm: true,
        install_name: None,
        needed: &[],
        rpaths: &[],
        macos: 14,
        is_signed: true,
    };

    pub fn bytes(&self) -> Vec<u8> {
        let named = |command: u64, fixed: usize, name: &str| {
            let size = (fixed + name.len() + 1).next_multiple_of(8);
            let mut bytes = fields(&[
                (command, 4),
                (size as u64, 4),
                (fixed as u64, 4),
                (0, fixed - 12),
            ]);
            bytes.extend(name.bytes());
            bytes.resize(size, 0);
            bytes
        };
        let mut commands = vec![fields(&[
            (0x32, 4),
            (24, 4),
            (1, 4),
            (self.macos << 16, 4),
            (0, 8),
        ])];
        commands.extend(self.install_name.map(|name| named(0xd, 24, name)));
        commands.extend(self.needed.iter().map(|name| named(0xc, 24, name)));
        commands.extend(self.rpaths.iter().map(|name| named(0x8000_001c, 12, name)));
        commands.extend(
            self.is_signed
                .then(|| fields(&[(0x1d, 4), (16, 4), (0, 4), (32, 4)])),
        );
        let (processor, kind) = (
            if self.is_arm { 12 } else { 7 },
            if self.install_name.is_some() { 6 } else { 2 },
        );
        let start = fields(&[(0xfeed_facf, 4), (0x100_0000 | processor, 8), (kind, 4)]);
        let (count, commands) = (commands.len() as u64, commands.concat());
        [
            start,
            fields(&[(count, 4), (commands.len() as u64, 4), (0, 8)]),
            commands,
        ]
        .concat()
    }
}

/// One file for several processors, whose parts lie megabytes apart.
pub fn universal(parts: &[Vec<u8>]) -> Vec<u8> {
    let mut header = vec![0xcafe_babe, parts.len() as u32];
    for (index, part) in parts.iter().enumerate() {
        header.extend([0, 0, (index as u32 + 1) << 21, part.len() as u32, 21]);
    }
    let header = header.into_iter().flat_map(u32::to_be_bytes).collect();
    parts.iter().fold(header, |file, part| {
        [pad(file, 1 << 21), part.clone()].concat()
    })
}
