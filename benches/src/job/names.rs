//! The values of `filename` and `directory`.

use std::collections::BTreeSet;
use std::mem;
use std::net::Ipv4Addr;

use anyhow::{Result, bail, ensure};

const FORM: &str = "tcp://HOST:PORT/NQN/NSID";

/// The files and namespaces in one `filename`.
pub fn filenames(text: &str) -> Result<Vec<String>> {
    let plain = text.replace("\\:", ":");
    if let Some(namespace) = spdk_address(&plain) {
        bail!("that is an address for SPDK. Name the namespace as {namespace}");
    }
    ensure!(
        !is_like_an_address(&plain),
        "that looks like an address. Name a namespace as {FORM}, or start a file's name with ./"
    );
    let names = split(text);
    ensure!(!names.is_empty(), "give it a value");
    let has_dash = names.iter().any(|name| name == "-");
    ensure!(!has_dash, "the standard input and output are not supported. Name a file");
    Ok(names)
}

pub fn directory(text: &str) -> Result<String> {
    match &split(text)[..] {
        [only] => Ok(only.clone()),
        _ => bail!("give one folder, and write a colon in its name as \\:"),
    }
}

pub fn is_namespace(name: &str) -> bool {
    name.contains("://")
}

/// The locations in a namespace's name. A `+` comes between its paths.
pub fn paths(name: &str) -> Vec<&str> {
    let joins = name.match_indices("://").skip(1).filter_map(|(at, _)| name[..at].rfind('+'));
    let (mut start, ends) = (0, BTreeSet::from_iter(joins.chain([name.len()])));
    ends.into_iter().map(|end| &name[mem::replace(&mut start, end + 1)..end]).collect()
}

/// Splits at unescaped colons, as fio does. Colons within a namespace's address do not split it.
fn split(text: &str) -> Vec<String> {
    let (mut names, parts) = (Vec::<String>::new(), Vec::from_iter(text.split(':')));
    for (index, part) in parts.iter().enumerate() {
        let is_scheme =
            parts.get(index + 1).is_some_and(|next| next.starts_with("//")) && !part.contains('+');
        let is_empty_end = part.is_empty() && index + 1 == parts.len();
        let continues = |name: &str| {
            part.starts_with("//") || is_namespace(name) && !is_scheme && !is_empty_end
        };
        match names.last_mut() {
            Some(name) if name.ends_with('\\') || continues(name) => {
                *name = format!("{}:{part}", name.strip_suffix('\\').unwrap_or(name));
            }
            _ => names.push((*part).into()),
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

/// Translates SPDK's `KEY=VALUE` or `KEY:VALUE` words into a namespace's address, with placeholders
/// for what they leave out.
fn spdk_address(text: &str) -> Option<String> {
    let words = text.trim_matches(['"', '\'']).split_whitespace();
    let pairs = Vec::from_iter(words.filter_map(|word| word.split_once(['=', ':'])));
    let value = |key: &str| pairs.iter().find(|it| it.0.eq_ignore_ascii_case(key)).map(|it| it.1);
    value("trtype").or(value("traddr")).or(value("subnqn"))?;
    let scheme = value("trtype").unwrap_or_default().to_ascii_lowercase();
    let Some(host) = value("traddr").filter(|_| scheme == "tcp" || scheme == "rdma") else {
        return Some(format!("{FORM}, or a local drive as /dev/nvme0n1"));
    };
    let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
    let (port, nqn) = (value("trsvcid").unwrap_or("4420"), value("subnqn").unwrap_or("NQN"));
    Some(format!("{scheme}://{host}:{port}/{nqn}/{}", value("ns").unwrap_or("NSID")))
}

/// Whether it is a namespace whose `tcp://` is missing or mistyped, and so would make local files.
fn is_like_an_address(text: &str) -> bool {
    if is_namespace(text) || text.starts_with(['/', '.']) {
        return false;
    }
    let head = |part: &str| part.split('/').next().unwrap_or_default().to_ascii_lowercase();
    let Some((first, rest)) = text.split_once(':') else {
        return head(text).parse::<Ipv4Addr>().is_ok();
    };
    let has_port =
        rest.split(':').any(|part| head(part).parse().is_ok_and(|port: u16| port >= 1024));
    let has_nqn = first.split('/').any(|segment| segment.starts_with("nqn."));
    has_port || has_nqn || matches!(&*head(first), "tcp" | "rdma")
}
