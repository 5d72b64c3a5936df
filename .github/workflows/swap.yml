# By hand, on a tag: puts that tag's front on a gated image. See docs/pipeline.md.
name: Swap

on:
  workflow_dispatch:
    inputs:
      gated:
        description: The tag of the gated image, such as sync-1.0.0-0-gabc1234-gfx1151
        required: true
        type: string

permissions:
  contents: read
  packages: write

env:
  REPOSITORY: ${{ vars.REGISTRY }}/${{ vars.IMAGE_NAME || 'maxusai/ollama' }}
  GATED: ${{ inputs.gated }}

jobs:
  swap:
    if: vars.REGISTRY != ''
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: docker/login-action@4907a6ddec9925e35a0a9e82d7399ccc52663121 # v4.1.0
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER || github.actor }}
          password: ${{ secrets.REGISTRY_PASSWORD || github.token }}
      - name: Swap, and sign
        run: cargo xtask swap "docker://$REPOSITORY:$GATED" --release --key env://SIGNING_KEY --to oci:target/candidate
        env:
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
      - name: Recheck the proof from the bytes
        run: cargo xtask verify oci:target/candidate --key env://SIGNING_KEY >> "$GITHUB_STEP_SUMMARY"
        env:
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
      - name: Push
        run: cargo xtask copy oci:target/candidate "docker://$REPOSITORY"
