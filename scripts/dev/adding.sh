# shellcheck shell=bash
# Sourced by the scripts that add this crate to a project. The commands are read from the README, so that they are
# the ones that a user runs. Each function works on the project in the current folder.

readme=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/README.md

# Prints the README's commands that start with a pattern, and fails if it has none.
readme_commands() {
    grep -oE "$1[^\`]*" "$readme" || {
        echo "error: the README has no command that starts with '$1'" >&2
        return 1
    }
}

# Runs the README's `cargo add` lines in their order. The arguments replace this crate's `--path`.
add_as_readme() {
    local lines words
    lines=$(readme_commands '^cargo add ') || return
    while read -ra words; do
        if [[ ${words[*]:2:2} == "burn-tile --path" ]]; then
            words=("${words[@]:0:3}" "$@" "${words[@]:5}")
        fi
        "${words[@]}" --quiet || return
    done <<<"$lines"
}

# Runs the README's line for a project that had locked Burn before it added this crate.
update_as_readme() {
    local line words
    line=$(readme_commands 'cargo update ') || return
    read -ra words <<<"$line"
    "${words[@]}" --quiet
}
