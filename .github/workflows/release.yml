# A version tag makes a draft release with a static binary and an image for each architecture.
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

  draft:
    needs: build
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
          (cd dist && sha256sum sluice* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes dist/*
