//! What is timed. Scripts run in a project that has `payload/` and `front`, with `$REGISTRY` on
//! loopback.

pub struct Job {
    pub name: &'static str,
    /// Run once, untimed.
    pub prepare: &'static str,
    /// Run untimed before every timed run.
    pub reset: &'static str,
    pub ours: &'static str,
    pub peer_name: &'static str,
    pub peer: &'static str,
    /// How many times faster than the peer dunnage should be.
    pub goal: u32,
}

/// Shell functions for the scripts.
pub const PRELUDE: &str = r#"
build() { dunnage image --arch "$ARCH" "$@"; }
buildah() { command buildah --root "$PWD/buildah" "$@"; }
cold() { rm -rf "$DUNNAGE_CACHE" out unpacked ./*.tar; }
clean_up() { cold; forget_images; buildah rm --all; buildah rmi --all; rm -rf pair; }
forget_images() {
    docker images --format '{{.Repository}}:{{.Tag}}' dunnage-benchmark | xargs -r docker rmi
}
new_front() { { cat front; date +%N; } > swap/opt/bin/front; chmod +x swap/opt/bin/front; }
umoci_insert() {
    umoci init --layout out
    umoci new --image out:t
    umoci insert --rootless --image out:t payload /opt/payload
    umoci insert --rootless --image out:t front /opt/bin/front
}
hash_in() {
    docker run --rm --network none -v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro \
        --entrypoint /usr/bin/find "$1" /opt/payload -type f -exec /usr/bin/sha256sum '{}' + | sort
}
"#;

pub const JOBS: &[Job] = &[
    Job {
        name: "cold folder to layout, gzip",
        prepare: "",
        reset: "cold",
        ours: "build gzip --to oci:out:t",
        peer_name: "`umoci insert`",
        peer: "umoci_insert",
        goal: 2,
    },
    Job {
        name: "the same with zstd",
        prepare: "",
        reset: "cold",
        ours: "build zstd --to oci:out:t",
        peer_name: "`umoci insert`",
        peer: "umoci_insert",
        goal: 3,
    },
    Job {
        name: "cold folder to registry",
        prepare: "",
        reset: "cold",
        ours: "build gzip --to docker://$REGISTRY/cold$RUN:t",
        peer_name: "`tar`, `crane append`",
        peer: "tar -cf layer.tar payload front; crane append -f layer.tar -t $REGISTRY/cold$RUN:t",
        goal: 3,
    },
    Job {
        name: "cold folder to a running Docker",
        prepare: "",
        reset: "cold; forget_images",
        ours: "build gzip --to docker-daemon:dunnage-benchmark:t",
        peer_name: "`docker build`",
        peer: "docker build -q -t dunnage-benchmark:t .",
        goal: 2,
    },
    Job {
        name: "rebuild with nothing changed",
        prepare: "build gzip; buildah bud -q --layers -t benchmark .",
        reset: "",
        ours: "build gzip",
        peer_name: "`buildah bud --layers`",
        peer: "buildah bud -q --layers -t benchmark .",
        goal: 30,
    },
    Job {
        name: "rebuild with nothing changed",
        prepare: "build gzip --to docker-daemon:dunnage-benchmark:t
            docker build -q -t dunnage-benchmark:peer .",
        reset: "",
        ours: "build gzip --to docker-daemon:dunnage-benchmark:t",
        peer_name: "`docker build`",
        peer: "docker build -q -t dunnage-benchmark:peer .",
        goal: 2,
    },
    Job {
        name: "swap with proof, in a registry",
        prepare: "build gzip --to docker://$REGISTRY/swap:gated
            dunnage gate docker://$REGISTRY/swap:gated --exec true",
        reset: "cold; new_front",
        ours: "dunnage -C swap swap docker://$REGISTRY/swap:gated \
            --binary swap/opt/bin/front --to docker://$REGISTRY/swap:ours$RUN",
        peer_name: "`tar`, `crane append`",
        peer: "tar -C swap -cf layer.tar opt
            crane append -b $REGISTRY/swap:gated -f layer.tar -t $REGISTRY/swap:peer$RUN",
        goal: 2,
    },
    Job {
        name: "swap with proof, into Docker",
        prepare: "build gzip --to docker-daemon:dunnage-benchmark:gated
            dunnage gate docker-daemon:dunnage-benchmark:gated --exec true",
        reset: "new_front",
        ours: "dunnage swap docker-daemon:dunnage-benchmark:gated \
            --binary swap/opt/bin/front --to docker-daemon:dunnage-benchmark:ours$RUN",
        peer_name: "`docker build`, `sha256sum` in both",
        peer: "docker build -q -t dunnage-benchmark:peer$RUN swap
            hash_in dunnage-benchmark:gated > gated.sums
            hash_in dunnage-benchmark:peer$RUN | cmp - gated.sums",
        goal: 10,
    },
    Job {
        name: "`verify`, cold",
        prepare: "build gzip --to docker://$REGISTRY/verify:t",
        reset: "cold",
        ours: "dunnage verify --bytes-only docker://$REGISTRY/verify:t",
        peer_name: "`crane export`, `tar`, `sha256sum`",
        peer: "crane export $REGISTRY/verify:t - | tar -xO | sha256sum",
        goal: 3,
    },
    Job {
        name: "`check` of a folder, cold",
        prepare: "",
        reset: "cold",
        ours: "dunnage check payload --arch $ARCH \
            --host-library libc.so.6 --host-library libstdc++.so.6 --host-library libgcc_s.so.1",
        peer_name: "`lddtree`, `cuobjdump --list-elf`",
        peer: "find payload -type f -name '*.so*' > libraries
            xargs /usr/bin/python3 /usr/bin/lddtree < libraries
            while read -r library; do cuobjdump --list-elf $library || true; done < libraries",
        goal: 5,
    },
    Job {
        name: "`diff` of two cold images",
        prepare: "rm -rf pair
            build gzip --to oci:pair:old
            library=$(find payload -type f -name '*.so*' | sort | tail -1)
            echo >> $library
            build gzip --to oci:pair:new
            truncate -s -1 $library",
        reset: "cold",
        ours: "dunnage diff oci:pair:old oci:pair:new || test $? = 1",
        peer_name: "`umoci raw unpack` twice, `diff -r`",
        peer: "mkdir unpacked
            for tag in old new; do umoci raw unpack --rootless --image pair:$tag unpacked/$tag; done
            diff -r unpacked/old unpacked/new || test $? = 1",
        goal: 3,
    },
    Job {
        name: "cold folder to layout, gzip",
        prepare: "",
        reset: "cold; docker builder prune --all --force",
        ours: "build gzip --to oci:out:t",
        peer_name: "BuildKit",
        peer: "docker buildx build -q --output type=oci,tar=false,dest=out .",
        goal: 2,
    },
    Job {
        name: "`inspect`, cold",
        prepare: "build gzip --to docker://$REGISTRY/inspect:t",
        reset: "cold",
        ours: "dunnage inspect docker://$REGISTRY/inspect:t",
        peer_name: "`crane export`, `tar -tv`",
        peer: "crane export $REGISTRY/inspect:t - | tar -tv",
        goal: 2,
    },
    Job {
        name: "`inspect`, warm",
        prepare: "build gzip --to docker://$REGISTRY/inspect:t
            dunnage inspect docker://$REGISTRY/inspect:t",
        reset: "",
        ours: "dunnage inspect docker://$REGISTRY/inspect:t",
        peer_name: "`crane export`, `tar -tv`",
        peer: "crane export $REGISTRY/inspect:t - | tar -tv",
        goal: 10,
    },
];
