//! The variables that configure the card.

use std::env;
use std::sync::LazyLock;

use crate::profile::{PROFILES, Profile};
use crate::report::breach;

pub struct Settings {
    pub profile: &'static Profile,
    pub network: String,
    pub devices: usize,
    /// How the names of the threads start that must make no call that can block.
    pub pollers: Vec<String>,
    pub checks: bool,
    pub payload: bool,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    profile: env::var("FARBLOCK_CARD_PROFILE").map_or(PROFILES[0], |name| profile(&name)),
    network: env::var("FARBLOCK_CARD_NETWORK").unwrap_or_default(),
    devices: env::var("FARBLOCK_CARD_DEVICES").map_or(1, |text| match text.parse() {
        Ok(count @ 1..=8) => count,
        _ => breach!("FARBLOCK_CARD_DEVICES is {text:?}. Set it to a number from 1 to 8"),
    }),
    pollers: (env::var("FARBLOCK_CARD_POLLERS").unwrap_or_default().split_whitespace())
        .map(String::from)
        .collect(),
    checks: is_on("FARBLOCK_CARD_CHECKS"),
    payload: is_on("FARBLOCK_CARD_PAYLOAD"),
});

fn profile(name: &str) -> &'static Profile {
    let found = PROFILES.into_iter().find(|profile| profile.name.to_bytes() == name.as_bytes());
    found.unwrap_or_else(|| {
        let names = PROFILES.map(|profile| profile.name);
        breach!("FARBLOCK_CARD_PROFILE is {name:?}. Set it to one of {names:?}")
    })
}

fn is_on(variable: &str) -> bool {
    match env::var(variable).as_deref() {
        Ok("on") | Err(_) => true,
        Ok("off") => false,
        Ok(other) => breach!("{variable} is {other:?}. Set it to on or off"),
    }
}
