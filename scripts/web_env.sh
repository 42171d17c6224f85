# shellcheck shell=bash
# Sourced by the scripts that build the page: finds or installs a Rust for wasm32 and wasm-bindgen.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/burn-tile
mkdir -p "$cache"
# It may be another Rust than the native builds', so it has its own folder.
export CARGO_TARGET_DIR=$cache/web-target
target=wasm32-unknown-unknown

missing() {
    echo "error: $1" >&2
    exit 1
}

has_target() {
    compgen -G "$(rustc --print target-libdir --target $target 2>/dev/null)/libstd-*" >/dev/null
}

from_conda() {
    local prefix=$cache/web-rust tool
    if [[ ! -d $prefix/lib/rustlib/$target ]]; then
        tool=$(command -v micromamba || command -v mamba || command -v conda) || return 1
        echo "installing Rust for $target into $prefix" >&2
        "$tool" create -y -q -p "$prefix" --override-channels -c conda-forge rust=1.96.0 "rust-std-$target=1.96.0" >&2 ||
            return 1
    fi
    export PATH=$prefix/bin:$PATH
}

command -v python3 >/dev/null || missing "found no python3, which serves the page."
has_target || { [[ ! -d $cache/web-rust ]] && rustup target add $target 2>/dev/null; } || from_conda ||
    missing "found no Rust for $target. Install rustup and run 'rustup target add $target', or install micromamba."

# The page takes the versions that the crate is tested with.
[[ $root/web/Cargo.lock -nt $root/Cargo.lock ]] || cp "$root/Cargo.lock" "$root/web/"

# Builds the page into a folder. Further arguments go to cargo.
build_page() {
    local version tools
    # The program has to be of the library's version.
    version=$(sed -n '/^name = "wasm-bindgen"$/{n;s/version = "\(.*\)"/\1/p;}' "$root/Cargo.lock")
    tools=$cache/wasm-bindgen-$version
    [[ -x $tools/bin/wasm-bindgen ]] || cargo install --root "$tools" wasm-bindgen-cli --version "$version" --bin wasm-bindgen

    cargo build --manifest-path "$root/web/Cargo.toml" --target $target --release "${@:2}"
    mkdir -p "$1"
    cp "$root"/web/page/* "$1"
    "$tools/bin/wasm-bindgen" --target web --no-typescript --remove-name-section --out-dir "$1/pkg" \
        "$CARGO_TARGET_DIR/$target/release/burn_tile_web.wasm"
}
