//! The command line. Its order matters, as fio's does: an option belongs to the `--name` before it.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use farblock::{DhchapKey, Host, Nqn, Options, Uuid};
use farblock_fabric::{NetworkOptions, key_file, parse_tos};

use crate::job::{self, Section, Setting, Sources};
use crate::sweep::{self, Axis};

pub const VERSION: &str = concat!("farblock-bench-", env!("CARGO_PKG_VERSION"));
pub const USAGE: &str = include_str!("usage.txt");

pub enum Request {
    Print(String),
    Run(Box<Arguments>),
}

#[derive(Default)]
pub struct Arguments {
    pub jobs: Sources,
    pub output: Option<PathBuf>,
    pub text: bool,
    pub json: bool,
    pub progress: bool,
    pub parse_only: bool,
    pub read_only: bool,
    pub destroy_data: bool,
    pub sweep: Vec<Axis>,
    pub report: Option<PathBuf>,
    host_nqn: Option<Nqn>,
    host_id: Option<Uuid>,
    /// The host's key and the controller's key, each with the path of its file.
    keys: [Option<(PathBuf, DhchapKey)>; 2],
    /// How long I/O waits for a lost target before its job fails.
    deadline: Duration,
    network: NetworkOptions,
    header_digest: bool,
    data_digest: bool,
}

pub fn parse(words: impl Iterator<Item = OsString>) -> Result<Request> {
    let words = Vec::from_iter(words);
    // Checked first, since later errors would echo a key that was given as an argument.
    key_file::check_arguments(&words)?;
    let mut words = words.into_iter().peekable();
    let mut arguments = Arguments {
        jobs: Sources { sections: vec![Section::new("global")], ..Sources::default() },
        text: true,
        deadline: Duration::from_secs(30),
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
        if let Some(switch) = arguments.switch(name) {
            *switch = job::values::boolean(value).with_context(|| word.clone())?;
            continue;
        }
        let value = match value {
            None if !job::is_switch(name) => {
                words.next_if(|it| !is_flag(it)).map(text).transpose()?
            }
            value => value.map(str::to_owned),
        };
        arguments.take(name, value).with_context(|| word.clone())?;
    }
    if let [None, Some(_)] = arguments.keys {
        bail!("--dhchap-controller-key-file needs --dhchap-key-file too");
    }
    if !arguments.sweep.is_empty() {
        arguments.report.get_or_insert_with(|| "farblock-bench.html".into());
    }
    Ok(Request::Run(Box::new(arguments)))
}

impl Arguments {
    fn switch(&mut self, name: &str) -> Option<&mut bool> {
        Some(match name {
            "parse-only" => &mut self.parse_only,
            "readonly" => &mut self.read_only,
            "destroy-data" => &mut self.destroy_data,
            "header-digest" => &mut self.header_digest,
            "data-digest" => &mut self.data_digest,
            _ => return None,
        })
    }

    fn take(&mut self, name: &str, value: Option<String>) -> Result<()> {
        let given = || value.as_deref().filter(|it| !it.is_empty()).context("give it a value");
        let key = || anyhow::Ok(Some((given()?.into(), DhchapKey::from_file(given()?)?)));
        match name {
            "name" => self.jobs.sections.push(Section::new(given()?)),
            "section" => self.jobs.only.push(given()?.into()),
            "output" => self.output = Some(given()?.into()),
            "report" => self.report = Some(given()?.into()),
            "sweep" => self.sweep.push(sweep::axis(given()?)?),
            "host-nqn" => self.host_nqn = Some(Nqn::from_input(given()?)?),
            "host-id" => self.host_id = Some(given()?.parse().ok().context("give a UUID")?),
            "dhchap-key-file" => self.keys[0] = key()?,
            "dhchap-controller-key-file" => self.keys[1] = key()?,
            "deadline" => self.deadline = job::values::time(given()?)?,
            "tos" => self.network.tos = Some(parse_tos(given()?).map_err(Error::msg)?),
            "ack-timeout" => self.network.ack_timeout = Some(given()?.parse().map_err(Error::msg)?),
            "output-format" => {
                (self.text, self.json) = match given()? {
                    "normal" => (true, false),
                    "json" => (false, true),
                    "normal,json" | "json,normal" => (true, true),
                    _ => bail!("the formats are normal and json"),
                }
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

    pub fn keys(&self) -> impl Iterator<Item = &(PathBuf, DhchapKey)> {
        self.keys.iter().flatten()
    }

    /// How to connect to targets.
    pub fn connection(&self) -> Options {
        let mut options = Options::new()
            .deadline(Some(self.deadline))
            .header_digest(self.header_digest)
            .data_digest(self.data_digest);
        if let Some(tos) = self.network.tos {
            options = options.tos(tos);
        }
        if let Some(timeout) = self.network.ack_timeout {
            options = options.ack_timeout(timeout.time());
        }
        if let Some((_, key)) = &self.keys[0] {
            options = options.dhchap_key(key.clone());
        }
        if let Some((_, key)) = &self.keys[1] {
            options = options.dhchap_controller_key(key.clone());
        }
        match (self.host_nqn.clone(), self.host_id.map(Uuid::into_bytes)) {
            (Some(nqn), Some(id)) => options.host(Host::new(nqn, id)),
            (Some(nqn), None) => options.host(Host::from_nqn(nqn)),
            (None, Some(id)) => options.host(Host::from_id(id)),
            (None, None) => options,
        }
    }
}
