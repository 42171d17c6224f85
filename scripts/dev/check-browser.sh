#!/usr/bin/env bash
# Drives the page and every family of kernels in headless Chromium. Arguments name the checks to run [default: all].
# With --mock first, it builds nothing, and runs only the page's own checks, on a mock of the wasm module.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

chromium=${CHROMIUM:-$(command -v chromium || command -v chromium-browser || command -v google-chrome || true)}
if [[ -z $chromium ]]; then
    echo "error: found no Chromium. Install your distribution's chromium package, or name the program in CHROMIUM." >&2
    exit 1
fi

drive() {
    local playwright=${XDG_CACHE_HOME:-$HOME/.cache}/burn-tile/playwright
    [[ -d $playwright ]] || python3 -m pip install -q --target "$playwright" playwright
    PYTHONPATH=$playwright python3 -B "$here/browser/$1" "$chromium" "${@:2}"
}

if [[ ${1:-} == --mock ]]; then
    drive page_checks.py "${@:2}"
    exit
fi

# Burn's CPU backend gives the right values. It runs natively, where the tests have built it already.
BURN_TILE_HOST_VALUES=$site/host.json "$here/../test.sh" --test suite -- --ignored write_the_hosts_values

source "$here/../web_env.sh"
build_page "$site" --features checks
cp "$here/browser/worker.js" "$site/check-worker.js"
drive check.py "$site" "$@"
