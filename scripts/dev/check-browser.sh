#!/usr/bin/env bash
# Drives the page and every family of kernels in headless Chromium. Arguments name the checks to run [default: all].
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

chromium=${CHROMIUM:-$(command -v chromium || command -v chromium-browser || command -v google-chrome || true)}
if [[ -z $chromium ]]; then
    echo "error: found no Chromium. Install your distribution's chromium package, or name the program in CHROMIUM." >&2
    exit 1
fi

# Burn's CPU backend gives the right values. It runs natively, where the tests have built it already.
BURN_TILE_HOST_VALUES=$site/host.json "$here/../test.sh" --test suite -- --ignored write_the_hosts_values

source "$here/../web_env.sh"
build_page "$site" --features checks
cp "$here/browser/worker.js" "$site/check-worker.js"
[[ -d $cache/playwright ]] || python3 -m pip install -q --target "$cache/playwright" playwright
PYTHONPATH=$cache/playwright python3 "$here/browser/check.py" "$chromium" "$site" "$@"
