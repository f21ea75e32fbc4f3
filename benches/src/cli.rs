//! The command line. Its order matters, as fio's does: an option belongs to the `--name` before it.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use farblock::{DhchapKey, Options, TlsKey};
use farblock_core::bindings::parse_options;
use farblock_fabric::key_file;

use crate::job::{self, Section, Setting, Sources};
use crate::report::Formats;
use crate::sweep::{self, Axis};

/// Tools that wrap fio look for its name and number, and these are of the fio whose output this has.
pub const VERSION: &str = concat!("fio-3.33-farblock-bench-", env!("CARGO_PKG_VERSION"));
pub const USAGE: &str = include_str!("usage.txt");

pub enum Request {
    Print(String),
    Run(Box<Arguments>),
}

#[derive(Default)]
pub struct Arguments {
    pub jobs: Sources,
    pub output: Option<PathBuf>,
    pub formats: Formats,
    pub status_interval: Option<Duration>,
    pub progress: bool,
    pub parse_only: bool,
    pub read_only: bool,
    pub destroy_data: bool,
    pub sweep: Vec<Axis>,
    pub report: Option<PathBuf>,
    pub compare: Vec<PathBuf>,
    /// The host's key and the controller's key, each with the path of its file.
    keys: [Option<(PathBuf, DhchapKey)>; 2],
    tls_key: Option<(PathBuf, TlsKey)>,
    /// The initiator's other options, by name.
    connection: Vec<(String, String)>,
}

const SWITCHES: [&str; 11] = [
    "parse-only",
    "readonly",
    "destroy-data",
    "minimal",
    "append-terse",
    "header-digest",
    "data-digest",
    "all-paths",
    "no-referrals",
    "concat",
    "allow-plain-text",
];

pub fn parse(words: impl Iterator<Item = OsString>) -> Result<Request> {
    let words = Vec::from_iter(words);
    // Checked first, since later errors would echo a key that was given as an argument.
    key_file::check_arguments(&words)?;
    let mut words = words.into_iter().peekable();
    let mut arguments = Arguments {
        jobs: Sources { sections: vec![Section::new("global")], ..Sources::default() },
        connection: vec![("deadline".into(), "30".into())],
        progress: io::stderr().is_terminal(),
        ..Arguments::default()
    };
    let is_flag = |word: &OsString| word.len() > 1 && word.as_encoded_bytes()[0] == b'-';
    let text = |word: OsString| word.into_string().map_err(|word| anyhow!("{word:?} is not UTF-8"));
    while let Some(word) = words.next() {
        if !is_flag(&word) {
            arguments.jobs.files.push(word.into());
            continue;
        }
        let word = text(word)?;
        let flag = word.trim_start_matches('-');
        let (name, value) = flag.split_once('=').map_or((flag, None), |(a, b)| (a, Some(b)));
        match name {
            "h" | "help" => return Ok(Request::Print(USAGE.into())),
            "v" | "V" | "version" => return Ok(Request::Print(format!("{VERSION}\n"))),
            _ => {}
        }
        let is_switch = SWITCHES.contains(&name) || job::is_switch(name);
        let is_value =
            |it: &OsString| if is_switch { it == "0" || it == "1" } else { !is_flag(it) };
        let value = match value {
            None => words.next_if(is_value).map(text).transpose()?,
            value => value.map(str::to_owned),
        };
        arguments.take(name, value).with_context(|| word.clone())?;
    }
    if let [None, Some(_)] = arguments.keys {
        bail!("--dhchap-controller-key-file needs --dhchap-key-file too");
    }
    if !arguments.sweep.is_empty() || !arguments.compare.is_empty() {
        arguments.report.get_or_insert_with(|| "farblock-bench.html".into());
    }
    Ok(Request::Run(Box::new(arguments)))
}

impl Arguments {
    fn take(&mut self, name: &str, value: Option<String>) -> Result<()> {
        let given = || value.as_deref().filter(|it| !it.is_empty()).context("give it a value");
        let switch = || job::values::boolean(value.as_deref());
        let key = || anyhow::Ok(Some((given()?.into(), DhchapKey::from_file(given()?)?)));
        match name {
            "name" => self.jobs.sections.push(Section::new(given()?)),
            "section" => self.jobs.only.push(given()?.into()),
            "output" => self.output = Some(given()?.into()),
            "report" => self.report = Some(given()?.into()),
            "sweep" => self.sweep.push(sweep::axis(given()?)?),
            "compare" => self.compare.push(given()?.into()),
            "parse-only" => self.parse_only = switch()?,
            "readonly" => self.read_only = switch()?,
            "destroy-data" => self.destroy_data = switch()?,

            "dhchap-key-file" => self.keys[0] = key()?,
            "dhchap-controller-key-file" => self.keys[1] = key()?,
            "tls-key-file" => self.tls_key = Some((given()?.into(), TlsKey::from_file(given()?)?)),
            "concat" | "allow-plain-text" => self.connect_with(name, switch()?)?,
            "host-nqn" | "host-id" | "tos" | "ack-timeout" | "keep-alive" | "policy"
            | "write-cache" => self.connect_with(name, given()?)?,
            "deadline" => {
                let time = job::values::time(given()?, "s").map(|it| it.as_secs_f64().to_string());
                self.connect_with(name, time.as_deref().unwrap_or(given()?))?
            }
            "header-digest" | "data-digest" | "all-paths" => self.connect_with(name, switch()?)?,
            "no-referrals" => self.connect_with("follow-referrals", !switch()?)?,

            "output-format" => self.formats.choose(given()?)?,
            "minimal" if switch()? => self.formats.choose("terse")?,
            "minimal" => {}
            "append-terse" => self.formats.terse |= switch()?,
            "terse-version" => {
                let version = given()?.parse().ok().filter(|it| (2..=5).contains(it));
                self.formats.terse_version = version.context("give 2, 3, 4 or 5")?;
            }
            "idle-prof" => {
                self.formats.idleness_of_each_cpu = Some(match given()? {
                    "system" => false,
                    "percpu" => true,
                    _ => bail!("give system or percpu"),
                })
            }
            "status-interval" => {
                let interval = job::values::time(given()?, "s")?;
                self.status_interval = Some(interval).filter(|it| !it.is_zero());
            }
            "eta" => {
                self.progress = match given()? {
                    "auto" => io::stderr().is_terminal(),
                    "always" => true,
                    "never" => false,
                    _ => bail!("give auto, always or never"),
                }
            }
            _ => {
                let setting = Setting { name: name.into(), value, origin: "command line".into() };
                self.jobs.sections.last_mut().expect("the first is global").settings.push(setting);
            }
        }
        Ok(())
    }

    fn connect_with(&mut self, name: &str, value: impl ToString) -> Result<()> {
        self.connection.push((name.into(), value.to_string()));
        self.connection().map(drop)
    }

    /// Each key's file, and what is wrong with it.
    pub fn key_files(&self) -> impl Iterator<Item = (&PathBuf, Option<String>)> {
        let tls = self.tls_key.iter().map(|(file, key)| (file, key.warning()));
        self.keys.iter().flatten().map(|(file, key)| (file, key.warning())).chain(tls)
    }

    /// How to connect to targets.
    pub fn connection(&self) -> Result<Options> {
        let pairs = self.connection.iter().map(|(name, value)| (&**name, &**value));
        let mut options = parse_options(pairs).map_err(Error::msg)?;
        if let Some((_, key)) = &self.keys[0] {
            options = options.dhchap_key(key.clone());
        }
        if let Some((_, key)) = &self.keys[1] {
            options = options.dhchap_controller_key(key.clone());
        }
        if let Some((_, key)) = &self.tls_key {
            options = options.tls_key(key.clone());
        }
        Ok(options)
    }
}
