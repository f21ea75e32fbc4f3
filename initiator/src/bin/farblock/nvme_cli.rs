//! What to tell somebody who has typed one of nvme-cli's flags.

use clap::error::{ContextKind, ContextValue, Error, ErrorKind};

const IN_THE_ADDRESS: &str =
    "give the target in one word: rdma://HOST:PORT/NQN, or tcp://HOST:PORT/NQN";

/// The flags of `nvme connect` and `nvme discover`, and what does their job here.
const ADVICE: [(&[&str], &str); 16] = [
    (&["-t", "--transport", "-a", "--traddr", "-s", "--trsvcid", "-n", "--nqn"], IN_THE_ADDRESS),
    (&["-w", "--host-traddr", "-f", "--host-iface"], "write SOURCE@HOST in the address"),
    (&["-q", "--hostnqn"], "use --host-nqn"),
    (&["-I", "--hostid"], "use --host-id"),
    (&["-i", "--nr-io-queues"], "use --queues"),
    (&["-Q", "--queue-size"], "use --depth"),
    (&["-k", "--keep-alive-tmo"], "use --keep-alive"),
    (&["-l", "--ctrl-loss-tmo", "--fast_io_fail_tmo"], "use --deadline"),
    (&["-c", "--reconnect-delay"], "a lost path is retried at once, and then at least every 2 s"),
    (
        &["-D", "--duplicate-connect"],
        "give each path its own source, as SOURCE@HOST in the address",
    ),
    (&["--tls", "--tls-key", "--tls_key"], "put the key in a file, and use --tls-key-file"),
    (&["-T"], "use --tos"),
    (&["-g", "--hdr-digest"], "use --header-digest"),
    (&["-G"], "use --data-digest"),
    (&["-S", "--dhchap-secret"], "put the key in a file, and use --dhchap-key-file"),
    (
        &["-C", "--dhchap-ctrl-secret"],
        "put the key in a file, and use --dhchap-controller-key-file",
    ),
];

/// Replaces the guesses in an error about such a flag.
pub fn explain(mut error: Error) -> Error {
    if error.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg)
        && let Some((_, advice)) = ADVICE.iter().find(|it| it.0.contains(&flag.as_str()))
    {
        let tip = format!("{flag} is nvme-cli's. Here, {advice}");
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
