#!/usr/bin/env bash
# The page's tests need Chromium. This installs Debian's, if there is none and no password is needed.
set -euo pipefail

for name in "${CHROMIUM:-chromium}" chromium-browser google-chrome; do
  if command -v "$name" > /dev/null; then exit 0; fi
done

sudo=()
if [ "$(id -u)" != 0 ]; then sudo=(sudo -n); fi
echo "Installing Chromium with apt-get." >&2
if ! "${sudo[@]}" apt-get -qq update >&2 ||
  ! "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq install -y --no-install-recommends chromium fonts-dejavu-core > /dev/null; then
  echo "Error: the tests need Chromium. Install it, or name it in CHROMIUM." >&2
  exit 1
fi
