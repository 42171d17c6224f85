# shellcheck shell=bash
# Sourced by the other scripts: finds or installs a Vulkan device, chooses the build, and keeps it out of the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/burn-tile
mkdir -p "$cache"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
named_device=${BURN_DEVICE:-}
export BURN_DEVICE=${BURN_DEVICE:-vulkan}

# Only a run that asks for CUDA builds it, so Vulkan needs neither CUDA nor LLVM.
[[ $BURN_DEVICE != cuda ]] || export BURN_TILE_CUDA_COMPILER=${BURN_TILE_CUDA_COMPILER:-cpp}
case ${BURN_TILE_CUDA_COMPILER:-} in
    "") export BURN_TILE_FEATURES= ;;
    cpp) export BURN_TILE_FEATURES=cuda-cpp ;;
    llvm) export BURN_TILE_FEATURES=cuda ;;
    *) echo "error: BURN_TILE_CUDA_COMPILER is \`$BURN_TILE_CUDA_COMPILER\`, which is neither cpp nor llvm." >&2 && exit 1 ;;
esac
# shellcheck disable=SC2034
package=(--locked --manifest-path "$root/Cargo.toml" --features "$BURN_TILE_FEATURES")
[[ -z $BURN_TILE_FEATURES ]] || source "$root/scripts/cuda_env.sh"

from_conda() {
    local prefix=$cache/lavapipe tool
    if ! compgen -G "$prefix/share/vulkan/icd.d/lvp_icd*.json" >/dev/null; then
        tool=$(command -v micromamba || command -v mamba || command -v conda) || return 1
        echo "installing lavapipe and a Vulkan loader into $prefix" >&2
        "$tool" create -y -q -p "$prefix" --override-channels -c conda-forge 'mesa-lavapipe>=25.3' libvulkan-loader >&2 ||
            return 1
    fi
    # Few of the prefix's libraries go on the path, since they shadow the system's. `Device::wgpu` tries OpenGL too,
    # whose older libxcb would otherwise stay loaded and keep lavapipe out.
    mkdir -p "$cache/loader"
    ln -sf "$prefix/lib/libvulkan.so.1" "$prefix"/lib/libxcb*.so.? "$cache/loader/"
    export LD_LIBRARY_PATH=$cache/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    # A GPU may have lacked only the loader.
    "$cache/probe" && return
    VK_DRIVER_FILES=$(compgen -G "$prefix/share/vulkan/icd.d/lvp_icd*.json")
    export VK_DRIVER_FILES
    "$cache/probe"
}

from_distribution() {
    [[ $EUID == 0 ]] || return 1
    if command -v apt-get; then
        apt-get update -q && apt-get install -qy libvulkan1 mesa-vulkan-drivers
    elif command -v dnf; then
        dnf install -qy vulkan-loader mesa-vulkan-drivers
    elif command -v pacman; then
        pacman -S --needed --noconfirm vulkan-icd-loader vulkan-swrast
    fi >&2
    "$cache/probe"
}

if [[ $BURN_DEVICE == vulkan || $BURN_DEVICE == wgpu ]]; then
    rustc --edition 2024 -o "$cache/probe" "$root/scripts/probe.rs"
    has_device=true
    "$cache/probe" || from_conda || from_distribution || has_device=false
    if [[ -e /dev/nvidiactl ]] && ! "$cache/probe" --gpu 2>/dev/null; then
        echo "This machine has an NVIDIA card, but no Vulkan driver for it. To run on the card, set BURN_DEVICE=cuda." >&2
        [[ -n $named_device ]] || { echo "To run on the CPU instead, set BURN_DEVICE=vulkan." >&2 && exit 1; }
    fi
    if ! $has_device; then
        echo "error: found no GPU with a Vulkan driver, and no lavapipe from Mesa 25.3 or later." >&2
        echo "Install your GPU's driver, or a recent mesa-vulkan-drivers and libvulkan1," >&2
        echo "or micromamba, through which this script installs lavapipe." >&2
        exit 1
    fi
fi
