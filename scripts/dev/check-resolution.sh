#!/usr/bin/env bash
# Adds this crate to new and existing projects as the README says, with each backend. It compiles nothing, and fails
# unless each project locks the versions of Burn, CubeCL, turso and llvm-sys that this crate is tested with.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
source "$root/scripts/dev/adding.sh"

outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT

# Cargo revises a lock file to suit a path dependency, but not to suit one from git. So both are tried, and the git
# repository is a copy that has the uncommitted manifests.
copy=$outside/burn-tile
git init --quiet "$copy"
cp -r "$root"/{Cargo.toml,benches} "$copy"
mkdir -p "$copy"/{,examples/common/}src
cp "$root/examples/common/Cargo.toml" "$copy/examples/common"
touch "$copy"/{,examples/common/}src/lib.rs
git -C "$copy" add .
git -C "$copy" -c user.name=check -c user.email=check@example.invalid -c commit.gpgsign=false commit --quiet -m Copy

# Prints a lock file's held crates, each with its version. The plugin leans on nothing in the three that are left out.
held() {
    awk -F'"' '/^name = / { name = $2 } /^version = "/ { print name, $2 }' "$1" |
        grep -E '^(burn|cubecl|cubek|turso|llvm-sys)' | grep -vE '^(burn-dataset|cubecl-hip-sys|cubek-fft) ' | sort
}

# Makes a project, runs a command in it, and compares its lock file with this crate's.
check() {
    local title=$1 project untested
    shift
    echo "$title"
    project=$(mktemp -d -p "$outside")
    cd "$project"
    cargo init --quiet --vcs none --name project
    "$@"
    if ! grep -q '^name = "burn-tile"$' Cargo.lock; then
        echo "error: the project's lock file lacks this crate" >&2
        exit 1
    fi
    # Of each crate that both files have, the project must have the same version.
    untested=$(join <(held Cargo.lock) <(held "$root/Cargo.lock") | awk '$2 != $3 { print $1, $2, "in place of", $3 }')
    if [[ $untested ]]; then
        printf 'error: the project locks versions that Cargo.toml should hold back:\n%s\n' "$untested" >&2
        exit 1
    fi
}

# The first argument is Burn's features, and the rest are for adding this crate.
add_after_burn() {
    cargo add --quiet burn@0.22 --no-default-features --features "$1"
    # A clash with the lock file fails this command, but only after it has written the manifest.
    cargo add --quiet burn-tile "${@:2}" 2>log || grep -q 'failed to select a version' log || { cat log >&2 && false; }
    update_as_readme
}

# The first argument is the feature to turn on, and the rest say where this crate is.
add_then_turn_on() {
    add_as_readme "${@:2}"
    cargo add --quiet burn-tile "${@:2}" --features "$1"
}

export LC_ALL=C
path=(--path "$copy")
git=(--git "file://$copy")
backends=$(sed -n '/^\[features\]/,/^$/s/ = .*//p' "$root/Cargo.toml" | grep -vxE 'default|remote')

check "new project, by path" add_as_readme "${path[@]}"
for features in $backends vulkan,remote; do
    check "new project, from git, with $features" add_as_readme "${git[@]}" --no-default-features --features "$features"
done
check "new project, by path, that turns on cuda later" add_then_turn_on cuda "${path[@]}"
check "existing project, by path, with cuda" add_after_burn std "${path[@]}" --features cuda
check "existing project that trains, from git" add_after_burn default,train "${git[@]}"
check "existing project, from git, with cuda and rocm" add_after_burn std "${git[@]}" --features cuda,rocm
for features in cuda rocm; do
    check "existing project on Burn's $features, from git" add_after_burn std,$features "${git[@]}" --features $features
done
echo passed
