//! Media types, and the annotations that dunnage reads back.

pub const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const OCI_TAR: &str = "application/vnd.oci.image.layer.v1.tar";
pub const OCI_GZIP: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
pub const OCI_ZSTD: &str = "application/vnd.oci.image.layer.v1.tar+zstd";
pub const OCI_EMPTY: &str = "application/vnd.oci.empty.v1+json";

pub const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
pub const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";
pub const DOCKER_TAR: &str = "application/vnd.docker.image.rootfs.diff.tar";
pub const DOCKER_GZIP: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";

pub const IN_TOTO: &str = "application/vnd.in-toto+json";
pub const SPDX: &str = "application/spdx+json";
pub const PROVENANCE: &str = "application/vnd.dunnage.provenance.v1+json";
pub const FILES: &str = "application/vnd.dunnage.files.v1+json";
pub const GATE: &str = "application/vnd.dunnage.gate.v1+json";
pub const PROOF: &str = "application/vnd.dunnage.proof.v1+json";
pub const HISTORY: &str = "application/vnd.dunnage.history.v1+json";
/// A Sigstore bundle, as cosign 3 attaches it.
pub const SIGNATURE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
/// The evidence that a verdict rests on.
pub const OF_A_VERDICT: [&str; 4] = [GATE, PROOF, HISTORY, SIGNATURE];
/// The evidence that every build attaches.
pub const OF_A_BUILD: [&str; 3] = [FILES, SPDX, PROVENANCE];
/// A manifest that travels as a blob of some evidence, where no registry's garbage collector can part the two.
pub const ENCLOSED_MANIFEST: &str = "application/vnd.dunnage.enclosed-manifest.v1+json";
/// A config, layer or statement that an enclosed manifest needs.
pub const ENCLOSED_BLOB: &str = "application/vnd.dunnage.enclosed-blob.v1";

pub use oci_spec::image::{
    ANNOTATION_CREATED, ANNOTATION_REF_NAME, ANNOTATION_REVISION, ANNOTATION_VERSION,
};
/// Where Docker's containerd store looks for an image's name in an archive.
pub const CONTAINERD_NAME_ANNOTATION: &str = "io.containerd.image.name";
