//! Options by name, as text. The names are those of the command's flags.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use farblock_fabric::{AckTimeout, Size, parse_time, parse_tos};

use crate::frontend::host_of;
use crate::types::{DhchapKey, Nqn, Options, Policy, TlsKey, Uuid, WriteCache};

const NAMES: &str = "host_nqn, host_id, dhchap_key, dhchap_key_file, dhchap_controller_key, \
    dhchap_controller_key_file, tls_key, tls_key_file, concat, allow_plain_text, queues, depth, \
    tos, ack_timeout, header_digest, data_digest, keep_alive, deadline, write_cache, policy, \
    all_paths, follow_referrals, only_writer and buffer_memory";

/// Reads pairs of a name and a value. An error names the option, and never shows its value, which
/// may be a key.
pub fn parse_options<'a>(
    pairs: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<Options, String> {
    let mut parsed = Parsed { options: Options::new(), host_nqn: None, host_id: None };
    for (name, value) in pairs {
        let name = name.trim().replace('-', "_");
        parsed.set(&name, value.trim()).map_err(|reason| format!("the option {name}: {reason}"))?;
    }
    Ok(match host_of(parsed.host_nqn, parsed.host_id) {
        Some(host) => parsed.options.host(host),
        None => parsed.options,
    })
}

struct Parsed {
    options: Options,
    host_nqn: Option<Nqn>,
    host_id: Option<Uuid>,
}

impl Parsed {
    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let options = self.options.clone();
        let key = || match name.ends_with("_file") {
            true => DhchapKey::from_file(value).map_err(text),
            false => value.parse().map_err(text),
        };
        self.options = match name {
            "host_nqn" => {
                self.host_nqn = Some(Nqn::from_input(value).map_err(text)?);
                options
            }
            "host_id" => {
                self.host_id = Some(value.parse().map_err(text)?);
                options
            }
            "dhchap_key" | "dhchap_key_file" => options.dhchap_key(key()?),
            "dhchap_controller_key" | "dhchap_controller_key_file" => {
                options.dhchap_controller_key(key()?)
            }
            "tls_key" => options.tls_key(value.parse().map_err(text)?),
            "tls_key_file" => options.tls_key(TlsKey::from_file(value).map_err(text)?),
            "concat" => options.secure_concatenation(switch(value)?),
            "allow_plain_text" => options.allow_plain_text(switch(value)?),
            "queues" => options.queues(number(value, 1..=1024)?),
            "depth" => options.depth(number(value, 1..=u16::MAX)?),
            "tos" => options.tos(parse_tos(value).map_err(text)?),
            "ack_timeout" => options.ack_timeout(value.parse::<AckTimeout>().map_err(text)?.time()),
            "header_digest" => options.header_digest(switch(value)?),
            "data_digest" => options.data_digest(switch(value)?),
            "keep_alive" => options.keep_alive(parse_keep_alive(value)?),
            "deadline" => options.deadline(parse_deadline(value)?),
            "write_cache" => options.write_cache(match value.trim_start_matches("write-") {
                "through" => WriteCache::Through,
                "back" => WriteCache::Back,
                _ => return Err("give through or back".into()),
            }),
            "policy" => options.policy(match &*value.replace('_', "-") {
                "failover" => Policy::Failover,
                "round-robin" => Policy::RoundRobin,
                "least-queue-depth" => Policy::LeastQueueDepth,
                _ => return Err("give failover, round-robin or least-queue-depth".into()),
            }),
            "all_paths" => options.all_paths(switch(value)?),
            "follow_referrals" => options.follow_referrals(switch(value)?),
            "only_writer" => options.only_writer(switch(value)?),
            "buffer_memory" => match value.parse().map_err(text)? {
                Size(bytes @ 0x20_0000..=0x100_0000_0000) => options.buffer_memory(bytes as usize),
                _ => return Err("give from 2M to 1T".into()),
            },
            _ => return Err(format!("there is none of that name. The options are {NAMES}")),
        };
        Ok(())
    }
}

fn text(error: impl Display) -> String {
    error.to_string()
}

fn number<T: FromStr + PartialOrd + Display>(
    value: &str,
    range: RangeInclusive<T>,
) -> Result<T, String> {
    let number = value.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("give a whole number from {} to {}", range.start(), range.end()))
}

fn switch(value: &str) -> Result<bool, &'static str> {
    match &*value.to_ascii_lowercase() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("give true or false"),
    }
}

fn seconds(text: &str) -> Option<Duration> {
    parse_time(text).ok().filter(|time| time.as_secs() <= u32::MAX.into())
}

/// Reads the time for [`Options::keep_alive`].
pub fn parse_keep_alive(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    seconds(text).filter(|time| allowed.contains(time)).ok_or("give from 0.1 to 3600 seconds")
}

/// Reads the time for [`Options::deadline`].
pub fn parse_deadline(text: &str) -> Result<Option<Duration>, &'static str> {
    match text {
        "never" => Ok(None),
        _ => seconds(text).map(Some).ok_or("give seconds, a time such as 5m, or `never`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Host;

    fn names() -> Vec<&'static str> {
        NAMES.split([',', ' ']).filter(|word| !["", "and"].contains(word)).collect()
    }

    #[test]
    fn options_read_as_the_flags_do() {
        let pairs = [("keep-alive", " 500ms"), ("deadline", "never"), ("policy", "round_robin")];
        let more =
            [("data_digest", "True"), ("buffer_memory", "8M"), ("host_nqn", "nqn.2026-12.a:b")];
        let options = parse_options(pairs.into_iter().chain(more)).unwrap();
        assert_eq!((options.keep_alive, options.deadline), (Duration::from_millis(500), None));
        assert_eq!((options.policy, options.buffer_memory), (Policy::RoundRobin, 8 << 20));
        assert!(options.data_digest && !options.header_digest);
        assert_eq!(options.host, Some(Host::from_nqn("nqn.2026-12.a:b".parse().unwrap())));
    }

    #[test]
    fn a_bad_key_is_not_shown() {
        let error = parse_options([("dhchap_key", "DHHC-1:00:c2VjcmV0:")]).unwrap_err();
        assert!(error.contains("dhchap_key") && !error.contains("c2VjcmV0"), "{error}");
    }

    proptest::proptest! {
        #[test]
        fn each_listed_name_is_known_and_takes_any_text(
            name in proptest::sample::select(names()),
            value in "[-0-9a-zA-Z. ]{0,24}|[0-9]{1,22}[smKT]?",
        ) {
            if let Err(error) = parse_options([(name, &*value)]) {
                assert!(error.contains(name) && !error.contains("none of that name"), "{error}");
            }
        }
    }
}
