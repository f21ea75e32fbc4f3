#!/bin/sh
# Regenerates src/rdma/verbs/sys.rs. Needs bindgen-cli, libclang, libibverbs-dev and librdmacm-dev.
set -eu
cd "$(dirname "$0")"

functions='ibv_(alloc_pd|dealloc_pd|reg_mr|reg_dmabuf_mr|dereg_mr|query_device|modify_qp|destroy_qp'
functions="$functions|create_comp_channel|destroy_comp_channel|get_cq_event|ack_cq_events"
functions="$functions|create_cq|destroy_cq|create_srq|destroy_srq"
functions="$functions|get_async_event|ack_async_event|event_type_str|wc_status_str)"
functions="$functions|rdma_(create_event_channel|destroy_event_channel|get_cm_event|ack_cm_event"
functions="$functions|create_id|destroy_id|migrate_id|set_option|bind_addr|listen|resolve_addr"
functions="$functions|resolve_route|connect|accept|reject|notify|disconnect|create_qp"
functions="$functions|get_src_port|get_devices)"

header=$(mktemp --suffix .h)
trap 'rm -f "$header"' EXIT
echo '#include <rdma/rdma_cma.h>' >"$header"

# librdmacm depends on libibverbs, so one handle finds the functions of both. System types come
# from the libc crate, which keeps the output valid on every architecture.
bindgen "$header" --output src/rdma/verbs/sys.rs \
  --dynamic-loading Library --dynamic-link-require-all --wrap-unsafe-ops \
  --allowlist-function "$functions" \
  --allowlist-type 'ibv_(access_flags|send_flags|qp_attr_mask|device_cap_flags)' \
  --allowlist-var 'RDMA_OPTION_ID(_AFONLY|_TOS|_ACK_TIMEOUT)?' \
  --blocklist-type '(_*pthread|__atomic_wide|_*sockaddr|in6?_addr|in_port_t|sa_family_t).*' \
  --raw-line 'use libc::{pthread_cond_t, pthread_mutex_t};' \
  --raw-line 'use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};' \
  --no-prepend-enum-name --no-layout-tests --no-doc-comments --no-derive-debug \
  --with-derive-default --default-non-copy-union-style manually_drop \
  --rust-edition 2024 --rust-target 1.85
rustfmt --edition 2024 src/rdma/verbs/sys.rs
