//! The grammar of job files: options as they are written, in sections.

use std::io::{self, Read};
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fmt, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use farblock_nvme::auth::Key;

const MAX_BYTES: usize = 1 << 20;
const MAX_SECTIONS: usize = 4096;
const MAX_NESTING: usize = 16;

static KEYWORDS: LazyLock<[(&str, usize); 3]> = LazyLock::new(|| {
    [
        ("$pagesize", rustix::param::page_size()),
        ("$mb_memory", crate::system::memory_bytes() >> 20),
        ("$ncpus", thread::available_parallelism().map_or(1, usize::from)),
    ]
});

/// One option, as it was written.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub name: String,
    pub value: Option<String>,
    /// The file and line, for messages.
    pub origin: String,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

#[derive(Clone, Debug)]
pub struct Section {
    pub name: String,
    pub settings: Vec<Setting>,
}

impl Section {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), settings: Vec::new() }
    }

    pub(super) fn is_global(&self) -> bool {
        self.name.starts_with("global")
    }
}

/// Reads a job file, or for `-` the standard input.
pub fn read(path: &Path) -> Result<Vec<Section>> {
    parse(&load(path)?, path)
}

pub fn parse(bytes: &[u8], path: &Path) -> Result<Vec<Section>> {
    let mut parser = Parser { sections: Vec::new(), budget: MAX_BYTES };
    let whole = || format!("the job file {} is too large", path.display());
    parser.charge(bytes.len()).with_context(whole)?;
    parser.parse_lines(bytes, path, 0)?;
    let (mut global_bytes, mut inherited_bytes) = (0, 0usize);
    for section in &parser.sections {
        if section.is_global() {
            global_bytes += section.settings.iter().map(|it| it.to_string().len()).sum::<usize>();
        } else {
            inherited_bytes = inherited_bytes.saturating_add(global_bytes);
        }
    }
    parser.charge(inherited_bytes).with_context(whole)?;
    Ok(parser.sections)
}

fn load(path: &Path) -> Result<Vec<u8>> {
    let (mut bytes, shown) = (Vec::new(), path.display());
    let source: io::Result<Box<dyn Read>> = match path == Path::new("-") {
        true => Ok(Box::new(io::stdin())),
        false => fs::File::open(path).map(|file| Box::new(file) as _),
    };
    source
        .and_then(|source| source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the job file {shown}"))?;
    ensure!(
        bytes.len() <= MAX_BYTES,
        "{shown} is too large for a job file, which may have 1 MiB. To measure it, use --filename"
    );
    Ok(bytes)
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, and normalises line ends to `\n`.
fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}

struct Parser {
    sections: Vec<Section>,
    /// What is left of [`MAX_BYTES`]. Whatever a few bytes can multiply is charged at each use: an
    /// included file, the value of a variable, and the global settings that a job inherits.
    budget: usize,
}

impl Parser {
    fn parse_lines(&mut self, bytes: &[u8], path: &Path, depth: usize) -> Result<()> {
        for (index, line) in decode(bytes).lines().enumerate() {
            let origin = format!("{}, line {}", path.display(), index + 1);
            let line = line.split([';', '#']).next().unwrap_or_default();
            let line = line.trim_matches(|c: char| c.is_whitespace() || c.is_control());
            if let Some(("include", name)) = line.split_once(char::is_whitespace) {
                ensure!(depth < MAX_NESTING, "{origin}: the files include each other in a circle");
                let name = Path::new(name.trim());
                let included = if name.exists() { name.into() } else { path.with_file_name(name) };
                let bytes = load(&included).with_context(|| origin.clone())?;
                self.charge(bytes.len()).context(origin)?;
                self.parse_lines(&bytes, &included, depth + 1)?;
            } else {
                self.parse_line(line, &origin, depth > 0).context(origin)?;
            }
        }
        Ok(())
    }

    fn parse_line(&mut self, line: &str, origin: &str, included: bool) -> Result<()> {
        ensure!(!line.contains([char::REPLACEMENT_CHARACTER, '\0']), "save the file as UTF-8");
        if let Some(header) = line.strip_prefix('[') {
            ensure!(!included, "an included file cannot start a section");
            ensure!(
                self.sections.len() < MAX_SECTIONS,
                "a job file may have {MAX_SECTIONS} sections. Split it into several, or use numjobs"
            );
            let name = header.strip_suffix(']').map(str::trim).filter(|name| !name.is_empty());
            let name = name.context("a section starts with a line like [job]")?;
            self.sections.push(Section::new(name));
            return Ok(());
        }
        let line = self.substitute(line, origin)?;
        ensure!(
            !Key::is_in(&line),
            "it has a key. Keep that in a file of its own, and name the file with --dhchap-key-file \
             or --tls-key-file"
        );
        if line.trim().is_empty() {
            return Ok(());
        }
        let Some(section) = self.sections.last_mut() else {
            bail!("{line:?} is outside any section. Put [global] or [JOB] above it");
        };
        let (name, value) = line.split_once('=').map_or((&*line, None), |(a, b)| (a, Some(b)));
        let (name, value) = (name.trim().into(), value.map(|value| value.trim().into()));
        section.settings.push(Setting { name, value, origin: origin.into() });
        Ok(())
    }

    /// Fills in `${VARIABLE}` and fio's three keywords.
    fn substitute(&mut self, mut line: &str, origin: &str) -> Result<String> {
        let mut text = String::new();
        while let Some((before, rest)) = line.split_once("${") {
            let (name, after) = rest.split_once('}').context("close the ${ with a }")?;
            text += before;
            match env::var(name) {
                Ok(value) => {
                    self.charge(value.len())?;
                    text += &value;
                }
                Err(env::VarError::NotPresent) => {
                    let note = format!("{origin}: ${{{name}}} is not set, so it is empty");
                    crate::log("note", &note);
                }
                Err(_) => bail!("${{{name}}} is not UTF-8"),
            }
            line = after;
        }
        text += line;
        for (keyword, value) in KEYWORDS.iter() {
            if text.contains(keyword) {
                text = text.replace(keyword, &value.to_string());
            }
        }
        Ok(text)
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.budget = self.budget.checked_sub(bytes).context(
            "a job file may come to 1 MiB, with what it includes, its variables filled in, and its \
             global options counted for each job. Split it into several",
        )?;
        Ok(())
    }
}
