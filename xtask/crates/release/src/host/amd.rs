//! AMD's GPUs, as the kernel's compute driver lists them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use dunnage_inspect::{Gpu, Target};

pub const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";

/// `None` if some node cannot be read, as in a container that was not given that GPU.
pub fn gpus(nodes: &Path) -> Option<Vec<Gpu>> {
    let nodes = match fs::read_dir(nodes) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Some(Vec::new()),
        listed => listed.ok()?,
    };

    let mut gpus = Vec::new();
    for node in nodes {
        let properties = fs::read_to_string(node.ok()?.path().join("properties")).ok()?;
        let is_processor = property(&properties, "simd_count")? == 0;
        if is_processor {
            continue;
        }
        // Two decimal digits each for the minor version and the stepping: 110501 is gfx1151.
        let version = u32::try_from(property(&properties, "gfx_target_version")?).ok()?;
        let arch = Target::amd(version / 10_000, version / 100 % 100, version % 100)?;
        gpus.push(Gpu {
            cwsr_size: property(&properties, "cwsr_size"),
            ..Gpu::of(arch)
        });
    }
    gpus.sort_by_key(|gpu| gpu.arch);
    Some(gpus)
}

fn property(properties: &str, name: &str) -> Option<u64> {
    let mut pairs = properties.lines().filter_map(|line| line.split_once(' '));
    let (_, value) = pairs.find(|(key, _)| *key == name)?;
    value.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nodes_become_gpus_unless_one_cannot_be_read() {
        let folder = tempfile::tempdir().unwrap();
        let nodes = folder.path().join("nodes");
        assert_eq!(gpus(&nodes), Some(Vec::new()));

        for (node, properties) in [
            ("0", "simd_count 0\ngfx_target_version 0\n"),
            (
                "1",
                "simd_count 80\ngfx_target_version 110501\ncwsr_size 19185664\n",
            ),
            ("2", "simd_count 416\ngfx_target_version 90010\n"),
        ] {
            fs::create_dir_all(nodes.join(node)).unwrap();
            fs::write(nodes.join(node).join("properties"), properties).unwrap();
        }
        assert_eq!(
            json!(gpus(&nodes)),
            json!([{"arch": "gfx90a"}, {"arch": "gfx1151", "cwsr_size": 19_185_664}])
        );

        fs::create_dir(nodes.join("3")).unwrap();
        assert_eq!(gpus(&nodes), None);
    }
}
