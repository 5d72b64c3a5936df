name: Set up
description: Installs the oldest Rust that dunnage supports, and lets build steps have their sandbox

runs:
  using: composite
  steps:
    - shell: bash
      run: |
        rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt --no-self-update
        echo RUSTUP_TOOLCHAIN=1.95 >> "$GITHUB_ENV"
    # Ubuntu forbids the user namespaces that cut a step off from the network. Your own runners are left as they are.
    - if: runner.environment == 'github-hosted'
      shell: bash
      run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
