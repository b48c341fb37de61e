#!/bin/sh
# Starts neb-run with the libraries in this folder, wherever it lies.
folder=$(dirname "$(readlink -f "$0")")/../libexec

# libcurl would look only where the system that it was built for keeps its certificates.
for file in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem; do
  if [ -z "$SSL_CERT_FILE" ] && [ -r "$file" ]; then export SSL_CERT_FILE="$file"; fi
done

# The loader fills in $ORIGIN itself. It would split the folder's own name at a colon or a semicolon.
own='$ORIGIN/../lib'
users=${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

# A machine's drivers and MPI may need its own C and C++ libraries, so those serve unless too old.
if LD_LIBRARY_PATH=$own$users "$folder/neb-run" --version >/dev/null 2>&1; then
  LD_LIBRARY_PATH=$own$users exec "$folder/neb-run" "$@"
fi
exec "$folder/neb-run-loader" --library-path "$own:$own/system$users" "$folder/neb-run" "$@"
