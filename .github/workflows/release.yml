# On a tag: builds, gates, signs and publishes each target. See docs/pipeline.md.
name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

concurrency: release-${{ github.ref }}

env:
  REPOSITORY: ${{ vars.REGISTRY }}/${{ vars.IMAGE_NAME || 'maxusai/ollama' }}
  GH_REPO: ${{ github.repository }}
  TAG: ${{ github.ref_name }}

jobs:
  draft:
    if: vars.REGISTRY != ''
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - run: gh release view "$TAG" || gh release create "$TAG" --draft --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}

  target:
    needs: draft
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: cpu, arch: "cpu", platform: "linux/amd64,linux/arm64" }
          - { name: cuda, arch: "sm_90,sm_120", platform: "linux/amd64" }
          - { name: hopper, arch: "sm_90", platform: "linux/amd64,linux/arm64" }
          - { name: rocm, arch: "gfx1151", platform: "linux/amd64" }
          - { name: metal, arch: "metal", platform: "darwin/arm64" }
    runs-on: ${{ vars[format('RUNNER_{0}', matrix.name)] || 'ubuntu-24.04' }}
    permissions:
      contents: write
      packages: write
    env:
      NAME: ${{ matrix.name }}
      ARCH: ${{ matrix.arch }}
      PLATFORM: ${{ matrix.platform }}
      TESTS: ${{ vars[format('TESTS_{0}', matrix.name)] }}
      UNTESTED: ${{ vars[format('ALLOW_UNTESTED_{0}', matrix.name)] == 'true' && '--allow-untested' || '' }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/setup
      - name: Let Docker start the arm64 image, for its smoke test
        if: contains(matrix.platform, 'linux/arm64') && runner.environment == 'github-hosted'
        run: sudo apt-get update -qq && sudo apt-get install -qq --yes qemu-user-static
      - name: Build twice, and sign
        run: cargo xtask image --arch "$ARCH" --platform "$PLATFORM" --release --repro --key env://SIGNING_KEY --to oci:target/candidate
        env:
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
      - name: Write the native archive
        run: cargo xtask payload --arch "$ARCH" --release --out "dist/ollama-{version}-{arch}.tar.zst"
      - name: Gate each platform
        run: cargo xtask gate oci:target/candidate --platform "$PLATFORM" ${TESTS:+--exec "$TESTS"} ${UNTESTED:+"$UNTESTED"} --key env://SIGNING_KEY --record "dist/gate-$NAME-{platform}.json"
        env:
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
      - name: Show what was tested, and what did not run
        run: cargo xtask matrix dist/gate-*.json >> "$GITHUB_STEP_SUMMARY"
      - uses: docker/login-action@4907a6ddec9925e35a0a9e82d7399ccc52663121 # v4.1.0
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER || github.actor }}
          password: ${{ secrets.REGISTRY_PASSWORD || github.token }}
      - name: Push
        run: cargo xtask copy oci:target/candidate "docker://$REPOSITORY"
      - run: gh release upload "$TAG" dist/* --clobber
        env:
          GH_TOKEN: ${{ github.token }}

  publish:
    needs: target
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - run: gh release edit "$TAG" --draft=false
        env:
          GH_TOKEN: ${{ github.token }}
