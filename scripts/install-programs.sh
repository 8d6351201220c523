#!/usr/bin/env bash
# The page's tests need Chromium, and as root, the routers' test needs iproute2 and nftables.
# This installs Debian's packages for those that are missing, if no password is needed.
set -euo pipefail

has() { for name in "$@"; do command -v "$name" > /dev/null && return; done; }
missing=()
has "${CHROMIUM:-chromium}" chromium-browser google-chrome || missing+=(chromium fonts-dejavu-core)
sudo=(sudo -n)
if [ "$(id -u)" = 0 ]; then
  sudo=()
  has tc || missing+=(iproute2)
  has nft || missing+=(nftables)
fi
[ ${#missing[@]} -gt 0 ] || exit 0

echo "Installing ${missing[*]} with apt-get." >&2
if ! "${sudo[@]}" apt-get -qq update >&2 ||
  ! "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq install -y --no-install-recommends "${missing[@]}" > /dev/null; then
  echo "Error: the tests need ${missing[*]}. Install them; CHROMIUM may name another browser." >&2
  exit 1
fi
