//! From flags to keys of the configuration file.

use std::num::NonZeroU64;
use std::path::{self, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{ArgGroup, Args, value_parser};
use farblock_fabric::{AckTimeout, Address, NetworkOptions, Size, parse_tos};
use farblock_target_api::Keys;
use serde_json::{Value, json};

#[derive(Args)]
pub struct Caps {
    /// The most commands in a second, or none
    #[arg(long, value_name = "N", value_parser = iops)]
    pub max_iops: Option<Value>,
    /// The most data in a second, such as 200M, or none
    #[arg(long, value_name = "SIZE", value_parser = bandwidth)]
    pub max_bandwidth: Option<Value>,
}

impl Caps {
    pub fn keys(self, prefix: &str) -> Keys {
        given([
            (&format!("{prefix}max_iops"), self.max_iops),
            (&format!("{prefix}max_bandwidth"), self.max_bandwidth),
        ])
    }
}

#[derive(Args)]
pub struct Network {
    /// The traffic class of what the target sends over TCP and iWARP: four times the DSCP
    #[arg(long, value_name = "N", value_parser = parse_tos)]
    tos: Option<u8>,
    /// How long an InfiniBand or RoCE card waits before it sends again, such as 67ms
    #[arg(long, value_name = "TIME")]
    ack_timeout: Option<AckTimeout>,
}

impl Network {
    pub fn options(&self) -> NetworkOptions {
        NetworkOptions { tos: self.tos, ack_timeout: self.ack_timeout }
    }

    pub fn keys(&self) -> Keys {
        let ack_timeout = self.ack_timeout.map(|it| it.to_string().into());
        given([("tos", self.tos.map(Value::from)), ("ack_timeout", ack_timeout)])
    }
}

pub fn given<const N: usize>(keys: [(&str, Option<Value>); N]) -> Keys {
    keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

pub fn set(flag: bool) -> Option<Value> {
    flag.then_some(Value::Bool(true))
}

pub fn some_cap() -> ArgGroup {
    ArgGroup::new("cap").args(["max_iops", "max_bandwidth"]).required(true).multiple(true)
}

pub fn up_to(max: u32) -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=i64::from(max))
}

pub fn absolute() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(path::absolute)
}

pub fn address(text: &str) -> anyhow::Result<String> {
    Ok(Address::of_target(text)?.to_string())
}

pub fn bytes(text: &str) -> Result<u64, String> {
    match text.parse().map_err(|error| format!("{error}"))? {
        Size(0) => Err("give a size above zero".to_owned()),
        Size(bytes) => Ok(bytes),
    }
}

/// Checks a size, and keeps it as it was typed, for the configuration file.
pub fn size(text: &str) -> Result<Value, String> {
    bytes(text).map(|bytes| if text.parse() == Ok(bytes) { json!(bytes) } else { json!(text) })
}

fn iops(text: &str) -> Result<Value, String> {
    match text.parse::<NonZeroU64>() {
        Ok(iops) => Ok(json!(iops)),
        Err(_) if text == "none" => Ok(Value::Null),
        Err(_) => Err("give a whole number above zero, or none".to_owned()),
    }
}

fn bandwidth(text: &str) -> Result<Value, String> {
    if text == "none" { Ok(Value::Null) } else { size(text.strip_suffix("/s").unwrap_or(text)) }
}
