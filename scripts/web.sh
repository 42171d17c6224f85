#!/usr/bin/env bash
# Builds a page that trains the small GPT on WebGPU, and serves it on localhost. The one argument is the port.
set -euo pipefail
port=${1:-8000}
if [[ $# -gt 1 || ! $port =~ ^[1-9][0-9]{0,4}$ || $port -gt 65535 ]]; then
    echo "usage: scripts/web.sh [PORT], where PORT is a number from 1 to 65535 [default: 8000]" >&2
    exit 2
fi
source "$(dirname "$0")/web_env.sh"
build_page "$cache/page"
if (exec 3<>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; then
    missing "port $port is in use. Name another, as in scripts/web.sh $((port % 65535 + 1))"
fi
echo "Open http://localhost:$port in a browser with WebGPU. Ctrl-C stops the server."
exec python3 -m http.server "$port" --bind 127.0.0.1 --directory "$cache/page" >/dev/null
