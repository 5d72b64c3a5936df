//! What happens to the service. Each stage starts from what the last one left, so each runs once.
//!
//! The sides write to the layouts `ours` and `peer`. `first` and `second` are BuildKit's images from
//! before and after a dependency changed.

pub struct Stage {
    pub name: &'static str,
    /// Run untimed, before both sides.
    pub prepare: &'static str,
    pub ours: &'static str,
    pub peer_name: &'static str,
    pub peer: &'static str,
    /// Run untimed, after each side.
    pub tidy: &'static str,
}

/// Every stack has its wheels at one address, so uv may remember nothing.
pub const FUNCTIONS: &str = r#"
export UV_NO_CACHE=1
ours() { dunnage -C app image --arch "$ARCH" --to oci:ours:t; }
buildkit() { docker buildx build -q --network host --output type=oci,tar=false,dest=peer,name=t app; }
prune() { docker builder prune --all --force; }
publish() { dunnage copy "oci:$1" "docker://$REGISTRY/$2:latest"; }
first_answer() {
    docker run -d --name dunnage-benchmark --network host "$REGISTRY/$1"
    until curl -sf http://127.0.0.1:8000; do docker top dunnage-benchmark; sleep 0.05; done
}
umoci_repack() {
    umoci raw unpack --rootless --image "$1:latest" unpacked
    [ -d peer ] || umoci init --layout peer
    umoci new --image "peer:$1"
    umoci insert --rootless --image "peer:$1" unpacked /
}
"#;

const BUILDKIT: &str = "BuildKit with uv";
const UMOCI: &str = "`umoci raw unpack`, `umoci insert`";
/// A side that had to compile its packages at the start would not be comparable.
const REMOVE_PULLED: &str = r#"
    docker exec dunnage-benchmark python -vc 'import service.main' 2> imports
    grep -q 'site-packages/.*\.pyc' imports
    if grep '^# code object from /opt/venv.*\.py$' imports; then exit 1; fi
    docker rm --force dunnage-benchmark
    docker images --format '{{.Repository}}' "$REGISTRY/*" | xargs docker rmi"#;

const INSPECT: Stage = Stage {
    name: "`inspect` of BuildKit's image, cold",
    prepare: "",
    ours: "dunnage inspect \"docker://$REGISTRY/peer:latest\"",
    peer_name: "`crane export`, `tar -tv`",
    peer: "crane export \"$REGISTRY/peer:latest\" - | tar -tv > listing",
    tidy: "",
};

pub const STAGES: &[Stage] = &[
    Stage {
        name: "cold, to a layout",
        // Each side has the interpreter and uv unpacked, and no wheel.
        prepare: "rm -rf ours peer first second unpacked \"$DUNNAGE_CACHE\"
            cp -a first-cache \"$DUNNAGE_CACHE\"
            cp base.toml app/pyproject.toml
            { cat base.lock; date '+# %N'; } > app/uv.lock
            dunnage -C app image --arch cpu
            cp whole.toml app/pyproject.toml
            cp whole.lock app/uv.lock
            sed -i /^compression/d app/images/service.toml
            docker load -i base.tar
            prune
            cat wheels/* > /dev/null",
        ours: "ours",
        peer_name: BUILDKIT,
        peer: "buildkit",
        tidy: "",
    },
    Stage {
        name: "one small dependency changes",
        // BuildKit can reuse nothing above the base, and its cache is large.
        prepare: "cp -al peer first; cp --remove-destination peer/index.json first
            sed -i s/changing==1/changing==2/ app/pyproject.toml
            uv lock --quiet --project app
            prune",
        ours: "ours",
        peer_name: BUILDKIT,
        peer: "buildkit",
        tidy: "",
    },
    Stage {
        name: "an edit to the application; ours is a swap, with its proof",
        prepare: "dunnage -C app gate oci:ours:t --exec true
            date '+# %N' >> app/src/service/main.py",
        ours: "dunnage -C app swap oci:ours:t --to oci:ours:swapped",
        peer_name: BUILDKIT,
        peer: "buildkit",
        tidy: "",
    },
    Stage {
        name: "`docker pull` to the first answer",
        prepare: "prune
            docker rmi dunnage-benchmark:base
            publish ours:t ours; rm -r ours
            publish peer:latest peer; rm -r peer
            sed -i '1i compression = \"zstd\"' app/images/service.toml
            dunnage -C app image --arch \"$ARCH\" --to \"docker://$REGISTRY/zstd:latest\"
            rm -r \"$DUNNAGE_CACHE\"",
        ours: "first_answer ours",
        peer_name: BUILDKIT,
        peer: "first_answer peer",
        tidy: REMOVE_PULLED,
    },
    Stage {
        name: "the same, with our layers in zstd",
        prepare: "",
        ours: "first_answer zstd",
        peer_name: BUILDKIT,
        peer: "first_answer peer",
        tidy: REMOVE_PULLED,
    },
    INSPECT,
    Stage {
        name: "the same, warm",
        ..INSPECT
    },
    Stage {
        name: "`repack` of BuildKit's first image, cold",
        prepare: "rm -r \"$DUNNAGE_CACHE\"; cat first/blobs/sha256/* > /dev/null",
        ours: "dunnage repack oci:first --to oci:ours:first",
        peer_name: UMOCI,
        peer: "umoci_repack first",
        tidy: "rm -rf unpacked \"$DUNNAGE_CACHE\"",
    },
    Stage {
        name: "the same for its second image",
        prepare: "rm -r first
            dunnage copy \"docker://$REGISTRY/peer:latest\" oci:second",
        ours: "dunnage repack oci:second --to oci:ours:second",
        peer_name: UMOCI,
        peer: "umoci_repack second",
        tidy: "rm -rf unpacked \"$DUNNAGE_CACHE\"",
    },
    Stage {
        name: "`docker pull` to the first answer, repacked",
        prepare: "publish ours:second repacked; rm -r ours peer second",
        ours: "first_answer repacked",
        peer_name: BUILDKIT,
        peer: "first_answer peer",
        tidy: REMOVE_PULLED,
    },
];
