"""Plumbing that several packages share. Other packages may import each of these:

- `http`, `proxies`, `backoff`: the HTTP client, its choice of a proxy, and retries
- `listener`, `tls`, `certificates`: serving HTTP, and loading, reloading and issuing certificates
- `files`, `documents`: the files that users give us, and the YAML and JSON in them
- `state_files`: the files that we write
- `kubernetes_messages`: what Kubernetes says only in words
- `clock`, `durations`, `subprocesses`, `threads`, and the packages `oci` and `webapi`
"""
