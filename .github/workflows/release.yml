# A version tag makes a draft release with a static binary and an image for each architecture,
# and the kubectl plugin for each platform.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {arch: arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: |
          sudo apt-get update
          sudo apt-get install --yes musl-tools
          rustup toolchain install 1.95 --profile minimal --target "$TARGET"
          CC=musl-gcc cargo +1.95 build --release --locked --target "$TARGET"
      - name: Pack
        run: |
          install -D "target/$TARGET/release/sluice" "dist/sluice-$ARCH"
          test "$("dist/sluice-$ARCH" --version)" = "sluice ${GITHUB_REF_NAME#v}"
          deploy/image/build "dist/sluice-$ARCH" "dist/sluice-image-$ARCH.tar"
          test "$(wc -c <"dist/sluice-image-$ARCH.tar")" -lt 25000000
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist

  # It is built apart from the daemon, which would otherwise get the plugin's features of `kube`.
  plugin:
    strategy:
      matrix:
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {platform: darwin-amd64, runner: macos-15-intel, target: x86_64-apple-darwin}
          - {platform: darwin-arm64, runner: macos-15, target: aarch64-apple-darwin}
          - {platform: windows-amd64, runner: windows-2025, target: x86_64-pc-windows-msvc, suffix: .exe}
    runs-on: ${{ matrix.runner }}
    defaults:
      run: {shell: bash}
    env:
      PLATFORM: ${{ matrix.platform }}
      TARGET: ${{ matrix.target }}
      PROGRAM: kubectl-sluice${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v4
      - name: Install musl
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes musl-tools
          echo CC=musl-gcc >>"$GITHUB_ENV"
      - name: Build
        run: |
          rustup toolchain install 1.95 --profile minimal --target "$TARGET"
          cargo +1.95 build --release --locked --target "$TARGET" --package kubectl-sluice
      - name: Pack
        run: |
          cp "target/$TARGET/release/$PROGRAM" .
          test "$("./$PROGRAM" --version)" = "kubectl-sluice ${GITHUB_REF_NAME#v}"
          mkdir dist
          tar -czf "dist/kubectl-sluice-$PLATFORM.tar.gz" "$PROGRAM" LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: plugin-${{ matrix.platform }}
          path: dist

  draft:
    needs: [build, plugin]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          helm package deploy/helm --destination dist
          deploy/krew/manifest "$GITHUB_REF_NAME" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" dist >dist/sluice.yaml
          (cd dist && sha256sum sluice* kubectl-sluice* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes dist/*
