//! Writers for the formats that no tool at hand can make.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;

const PAGE: usize = 4096;

// Values of `EF_AMDGPU_MACH`.
pub const GFX1100: u32 = 0x41;
pub const GFX1151: u32 = 0x4a;
pub const GFX12_GENERIC: u32 = 0x59;

/// Writes little-endian fields one after another.
#[derive(Default)]
struct Fields(Vec<u8>);

impl Fields {
    fn new() -> Self {
        Self::default()
    }

    fn bytes(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend(bytes.as_ref());
        self
    }

    fn zeros(self, count: usize) -> Self {
        self.bytes(vec![0; count])
    }

    fn u8(self, value: u8) -> Self {
        self.bytes([value])
    }

    fn u16(self, value: u16) -> Self {
        self.bytes(value.to_le_bytes())
    }

    fn u32(self, value: u32) -> Self {
        self.bytes(value.to_le_bytes())
    }

    fn u64(self, value: u64) -> Self {
        self.bytes(value.to_le_bytes())
    }

    fn pad_to(mut self, boundary: usize) -> Self {
        self.0.resize(self.0.len().next_multiple_of(boundary), 0);
        self
    }

    fn finish(self) -> Vec<u8> {
        self.0
    }
}

/// An ELF file for a GPU, with no code: its only section holds the names of sections.
fn code_object(os_abi: u8, abi_version: u8, machine: u16, flags: u32) -> Vec<u8> {
    let header = Fields::new()
        .bytes(b"\x7fELF")
        .bytes([2, 1, 1]) // 64-bit, little-endian, version 1
        .u8(os_abi)
        .u8(abi_version)
        .pad_to(16)
        .u16(2) // e_type: executable
        .u16(machine)
        .u32(1) // e_version
        .u64(0) // e_entry
        .u64(0) // e_phoff
        .u64(80) // e_shoff
        .u32(flags)
        .u16(64) // e_ehsize
        .u16(56) // e_phentsize
        .u16(0) // e_phnum
        .u16(64) // e_shentsize
        .u16(2) // e_shnum
        .u16(1); // e_shstrndx
    header
        .bytes(b"\0.shstrtab")
        .pad_to(16)
        .zeros(64) // the null section
        .u32(1) // sh_name
        .u32(3) // sh_type: strings
        .zeros(16) // sh_flags, sh_addr
        .u64(64) // sh_offset
        .u64(11) // sh_size
        .zeros(8) // sh_link, sh_info
        .u64(1) // sh_addralign
        .u64(0) // sh_entsize
        .finish()
}

pub fn cubin(capability: u32) -> Vec<u8> {
    const EM_CUDA: u16 = 190;
    // Blackwell came with a new ABI, which moves the capability within the flags.
    if capability < 100 {
        code_object(0x33, 7, EM_CUDA, 0x500 | capability)
    } else {
        code_object(0x41, 8, EM_CUDA, capability << 8)
    }
}

pub fn hsaco(processor: u32) -> Vec<u8> {
    const ELFOSABI_AMDGPU_HSA: u8 = 64;
    const EM_AMDGPU: u16 = 224;
    code_object(ELFOSABI_AMDGPU_HSA, 3, EM_AMDGPU, processor)
}

/// One fatbin for each list of names, such as `sm_90a compute_80`. A name may end in the version of
/// its format, as `compute_80@9.0` does.
pub fn fatbins(lists: &[&str]) -> Vec<u8> {
    lists.iter().flat_map(|names| fatbin(names)).collect()
}

fn fatbin(names: &str) -> Vec<u8> {
    let entries: Vec<u8> = names.split_whitespace().flat_map(fatbin_entry).collect();
    Fields::new()
        .u32(0xba55_ed50) // magic number
        .u16(1) // version
        .u16(16) // size of this header
        .u64(entries.len() as u64)
        .bytes(entries)
        .finish()
}

fn fatbin_entry(name: &str) -> Vec<u8> {
    const PTX: u16 = 1;
    const CUBIN: u16 = 2;
    const FOR_64_BIT_LINUX: u64 = 0x11;

    let usual_version = if name.starts_with("sm") { "1.7" } else { "8.0" };
    let (name, version) = name.split_once('@').unwrap_or((name, usual_version));
    let (major, minor) = version.split_once('.').unwrap();
    let (prefix, architecture) = name.split_once('_').unwrap();
    let capability = architecture.trim_end_matches(['a', 'f']).parse().unwrap();
    let suffix_flag = match architecture.chars().last() {
        Some('a') => 0x10_0000,
        Some('f') => 0x20_0000,
        _ => 0,
    };
    let (kind, payload) = match prefix {
        "sm" => (CUBIN, cubin(capability)),
        _ => (PTX, ptx(architecture)),
    };

    Fields::new()
        .u16(kind)
        .u16(0x101) // version of this header
        .u32(80) // size of this header
        .u64(payload.len() as u64)
        .u32(0) // compressed size
        .u32(64) // where the options are described
        .u16(minor.parse().unwrap())
        .u16(major.parse().unwrap())
        .u32(capability)
        .zeros(8) // no file name
        .u64(FOR_64_BIT_LINUX | suffix_flag)
        .zeros(16)
        .u32(72) // where the options begin
        .pad_to(80)
        .bytes(payload)
        .finish()
}

fn ptx(architecture: &str) -> Vec<u8> {
    let text = format!(".version 8.0\n.target sm_{architecture}\n.address_size 64\n\0");
    Fields::new().bytes(text).pad_to(8).finish()
}

/// An offload bundle for some processors, such as `gfx1100 gfx90a:xnack+`.
pub fn bundle(processors: &str) -> Vec<u8> {
    let processors: Vec<_> = processors.split_whitespace().collect();
    // Only the IDs are read, so any code object will do.
    let code = hsaco(GFX1100);

    let mut bundle = Fields::new()
        .bytes(b"__CLANG_OFFLOAD_BUNDLE__")
        .u64(1 + processors.len() as u64)
        .bytes(bundle_entry("host-x86_64-unknown-linux-gnu-", PAGE, 0));
    for (index, processor) in processors.iter().enumerate() {
        let id = format!("hipv4-amdgcn-amd-amdhsa--{processor}");
        bundle = bundle.bytes(bundle_entry(&id, (index + 1) * PAGE, code.len()));
    }
    for _ in &processors {
        bundle = bundle.pad_to(PAGE).bytes(&code);
    }
    bundle.finish()
}

fn bundle_entry(id: &str, offset: usize, size: usize) -> Vec<u8> {
    Fields::new()
        .u64(offset as u64)
        .u64(size as u64)
        .u64(id.len() as u64)
        .bytes(id)
        .finish()
}

#[derive(Clone, Copy)]
pub enum Method {
    Zlib = 0,
    Zstd = 1,
}

pub fn compressed(bundle: &[u8], version: u16, method: Method) -> Vec<u8> {
    let payload = match method {
        Method::Zstd => zstd::bulk::compress(bundle, 3).unwrap(),
        Method::Zlib => {
            let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
            encoder.write_all(bundle).unwrap();
            encoder.finish().unwrap()
        }
    };
    with_compression_header(&payload, bundle.len() as u32, version, method)
}

/// A compressed bundle that claims to have `plain_size` bytes once it is decompressed.
pub fn with_compression_header(
    payload: &[u8],
    plain_size: u32,
    version: u16,
    method: Method,
) -> Vec<u8> {
    let start = Fields::new().bytes(b"CCOB").u16(version).u16(method as u16);
    // From version 2 on, the header gives the size of the whole, itself included.
    let with_sizes = match version {
        1 => start.u32(plain_size),
        2 => start.u32(24 + payload.len() as u32).u32(plain_size),
        _ => start.u64(32 + payload.len() as u64).u64(plain_size.into()),
    };
    let hash = [7; 8];
    with_sizes.bytes(hash).bytes(payload).finish()
}

/// The contents of a `.hip_fatbin` section: each bundle begins a page, and a NUL follows it.
pub fn on_pages(bundles: &[Vec<u8>]) -> Vec<u8> {
    let mut section = Fields::new();
    for bundle in bundles {
        section = section.pad_to(PAGE).bytes(bundle).u8(0);
    }
    section.finish()
}

/// The MessagePack for `{"kernel_name": "k", "kpack_search_paths": [search_path]}`.
pub fn kpack_reference(search_path: &str) -> Vec<u8> {
    Fields::new()
        .u8(0x82) // a map of two
        .bytes(b"\xabkernel_name\xa1k")
        .bytes(b"\xb2kpack_search_paths")
        .u8(0x91) // an array of one
        .u8(0xd9) // a string, whose length follows
        .u8(search_path.len() as u8)
        .bytes(search_path)
        .finish()
}

/// An `ld.so.cache` with one library.
pub fn loader_cache(path: &str) -> Vec<u8> {
    const PATH_OFFSET: u32 = 72;
    // The name is the end of the path.
    let name_offset = PATH_OFFSET + path.rfind('/').unwrap() as u32 + 1;
    Fields::new()
        .bytes(b"glibc-ld.so.cache1.1")
        .u32(1) // number of entries
        .pad_to(48)
        .u32(0x303) // for glibc on x86-64
        .u32(name_offset)
        .u32(PATH_OFFSET)
        .zeros(12) // for any kernel and any processor
        .bytes(path)
        .u8(0)
        .finish()
}

pub fn metallib(macos: u16) -> Vec<u8> {
    Fields::new()
        .bytes(b"MTLB")
        .u16(0x8001) // for macOS
        .u16(2) // major version of the format
        .u16(7) // minor version of the format
        .u8(0) // an executable library
        .u8(0x81) // macOS again
        .u16(macos)
        .u16(0) // minor version of macOS
        .u64(24) // size of the file
        .finish()
}

pub struct MachO<'a> {
    pub is_arm: bool,
    /// A program has none.
    pub install_name: Option<&'a str>,
    pub needed: &'a [&'a str],
    pub rpaths: &'a [&'a str],
    pub macos: u32,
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
        const CPU_TYPE_X86_64: u32 = 0x100_0007;
        const CPU_TYPE_ARM64: u32 = 0x100_000c;
        const MH_EXECUTE: u32 = 2;
        const MH_DYLIB: u32 = 6;

        let processor = if self.is_arm {
            CPU_TYPE_ARM64
        } else {
            CPU_TYPE_X86_64
        };
        let file_type = match self.install_name {
            Some(_) => MH_DYLIB,
            None => MH_EXECUTE,
        };
        let commands = self.load_commands();
        let all_commands = commands.concat();

        Fields::new()
            .u32(0xfeed_facf) // magic number
            .u32(processor)
            .u32(0) // subtype of the processor
            .u32(file_type)
            .u32(commands.len() as u32)
            .u32(all_commands.len() as u32)
            .zeros(8) // flags, and a reserved field
            .bytes(all_commands)
            .finish()
    }

    fn load_commands(&self) -> Vec<Vec<u8>> {
        const LC_LOAD_DYLIB: u32 = 0xc;
        const LC_ID_DYLIB: u32 = 0xd;
        const LC_RPATH: u32 = 0x8000_001c;
        const LC_CODE_SIGNATURE: u32 = 0x1d;
        const LC_BUILD_VERSION: u32 = 0x32;

        let build_version = Fields::new()
            .u32(1) // macOS
            .u32(self.macos << 16)
            .zeros(8); // the SDK, and the number of tools
        let mut commands = vec![load_command(LC_BUILD_VERSION, build_version)];

        // A name's offset counts from the start of its command.
        let dylib = |name: &str| Fields::new().u32(24).zeros(12).bytes(name).u8(0);
        let rpath = |name: &str| Fields::new().u32(12).bytes(name).u8(0);
        if let Some(name) = self.install_name {
            commands.push(load_command(LC_ID_DYLIB, dylib(name)));
        }
        for name in self.needed {
            commands.push(load_command(LC_LOAD_DYLIB, dylib(name)));
        }
        for name in self.rpaths {
            commands.push(load_command(LC_RPATH, rpath(name)));
        }
        if self.is_signed {
            let offset_and_size = Fields::new().u32(0).u32(32);
            commands.push(load_command(LC_CODE_SIGNATURE, offset_and_size));
        }
        commands
    }
}

fn load_command(command: u32, body: Fields) -> Vec<u8> {
    let body = body.pad_to(8).finish();
    let size = 8 + body.len() as u32;
    Fields::new().u32(command).u32(size).bytes(body).finish()
}

/// One Mach-O file for several processors, whose slices lie megabytes apart.
pub fn universal(slices: &[Vec<u8>]) -> Vec<u8> {
    const ALIGNMENT_BITS: u32 = 21;

    let mut header = vec![0xcafe_babe, slices.len() as u32];
    for (index, slice) in slices.iter().enumerate() {
        let offset = (index as u32 + 1) << ALIGNMENT_BITS;
        // The processor and its subtype are left at 0, as each slice has them too.
        header.extend([0, 0, offset, slice.len() as u32, ALIGNMENT_BITS]);
    }

    let mut file = Fields::new();
    for word in header {
        file = file.bytes(word.to_be_bytes());
    }
    for slice in slices {
        file = file.pad_to(1 << ALIGNMENT_BITS).bytes(slice);
    }
    file.finish()
}
