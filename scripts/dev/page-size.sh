#!/usr/bin/env bash
# Prints what the plugin adds to the page's compressed size, and fails if that is more than a quarter.
set -euo pipefail
source "$(dirname "$0")/../web_env.sh"
sites=$(mktemp -d)
trap 'rm -rf "$sites"' EXIT

compressed() {
    find "$1" -type f -exec gzip -9c {} + | wc -c
}

build_page "$sites/stock" --no-default-features
build_page "$sites/plugin"
stock=$(compressed "$sites/stock")
plugin=$(compressed "$sites/plugin")
echo "gzip: $stock bytes on stock Burn, $plugin with the plugin, which adds $(((plugin - stock) * 100 / stock))%"
((4 * plugin <= 5 * stock))
