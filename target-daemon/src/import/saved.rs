//! The file that `nvmetcli save` writes.
//!
//! An attribute `GROUP_NAME` of configfs is saved as `"GROUP": {"NAME": "text"}`. A file that was
//! written by hand may leave any out, or give numbers for text and text for numbers.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, anyhow, bail};
use farblock_target_core::export::NamespaceExport;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(expecting = "an object with subsystems, ports and hosts")]
pub struct Saved {
    pub subsystems: Vec<Subsystem>,
    #[serde(default)]
    pub ports: Vec<Port>,
    #[serde(default)]
    pub hosts: Vec<Host>,
    #[serde(default)]
    pub discovery: Group,
}

#[derive(Deserialize)]
pub struct Subsystem {
    pub nqn: String,
    #[serde(default)]
    pub attr: Group,
    #[serde(default)]
    pub allowed_hosts: Vec<String>,
    #[serde(default)]
    pub namespaces: Vec<Namespace>,
    #[serde(default)]
    pub passthru: Vec<Passthru>,
}

#[derive(Deserialize)]
pub struct Namespace {
    pub nsid: Text,
    pub enable: Option<Text>,
    #[serde(default)]
    pub device: Group,
    #[serde(default)]
    pub ana: Group,
    pub ana_grpid: Option<Text>,
    #[serde(default)]
    pub resv: Group,
}

#[derive(Deserialize)]
pub struct Passthru {
    pub enable: Option<Text>,
    #[serde(default)]
    pub device: Group,
}

#[derive(Deserialize)]
pub struct Port {
    pub portid: Text,
    #[serde(default)]
    pub addr: Group,
    #[serde(default)]
    pub param: Group,
    #[serde(default)]
    pub subsystems: Vec<String>,
    #[serde(default)]
    pub ana_groups: Vec<AnaGroup>,
    #[serde(default)]
    pub referrals: Vec<Referral>,
}

#[derive(Deserialize)]
pub struct Referral {
    pub enable: Option<Text>,
    #[serde(default)]
    pub addr: Group,
}

#[derive(Deserialize)]
pub struct AnaGroup {
    pub grpid: Text,
    #[serde(default)]
    pub ana: Group,
}

#[derive(Deserialize)]
pub struct Host {
    pub nqn: String,
    pub dhchap: Option<Group>,
}

#[derive(Default, Deserialize)]
pub struct Group(BTreeMap<String, Text>);

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Text(String);

impl Saved {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.context("it is not UTF-8. Give the file that `nvmetcli save` writes")?;
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| anyhow!("{error}. Give the file that `nvmetcli save` writes"))
    }
}

impl Namespace {
    pub fn ana_group(&self) -> Result<u32> {
        let group = self.ana_grpid.as_ref().or(self.ana.get("grpid"));
        // nvmetcli saves 0 on a kernel that has no ANA.
        let group = group.filter(|group| group.0 != "0");
        group.map_or(Ok(1), |it| it.number("ana_grpid", 1..=NamespaceExport::MAX_ANA_GROUP))
    }
}

impl Group {
    /// An attribute, unless it is absent or blank.
    pub fn get(&self, name: &str) -> Option<&Text> {
        self.0.get(name).filter(|value| !value.0.is_empty())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name).map(|value| value.0.as_str())
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        self.get(name).map_or(Ok(false), |value| value.flag(name))
    }

    pub fn names_other_than(&self, known: &[&str]) -> Vec<&str> {
        self.0.keys().map(String::as_str).filter(|name| !known.contains(name)).collect()
    }
}

impl Text {
    pub fn flag(&self, name: &str) -> Result<bool> {
        match self.0.to_ascii_lowercase().as_str() {
            "1" | "y" | "yes" | "on" | "true" => Ok(true),
            "0" | "n" | "no" | "off" | "false" => Ok(false),
            _ => bail!("{name} is {:?}. Give 0 or 1", self.0),
        }
    }

    pub fn number(&self, name: &str, range: RangeInclusive<u32>) -> Result<u32> {
        let (least, most) = (range.start(), range.end());
        let number = self.0.parse().ok().filter(|number| range.contains(number));
        number.with_context(|| format!("{name} is {:?}. Give {least} to {most}", self.0))
    }
}

impl TryFrom<Value> for Text {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(text) => Ok(Self(text.trim().to_owned())),
            Value::Number(number) if !number.is_f64() => Ok(Self(number.to_string())),
            Value::Bool(flag) => Ok(Self(u8::from(flag).to_string())),
            _ => Err("expected text or a whole number"),
        }
    }
}
