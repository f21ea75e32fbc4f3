//! Collects jobs from the command line and from job files.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::{Job, Refusals, Section, Setting, file};

/// A job's section, with the global settings that came before it.
#[derive(Clone, Debug)]
pub struct Definition {
    pub section: Section,
    pub inherited: Vec<Setting>,
    /// The job is the first of its file, and so waits for the jobs of the previous file.
    pub(super) starts_a_file: bool,
}

#[derive(Default)]
pub struct Sources {
    /// The job options of the command line, which start in a global section.
    pub sections: Vec<Section>,
    pub files: Vec<PathBuf>,
    /// The jobs that `--section` selects. If it is empty, all run.
    pub only: Vec<String>,
}

impl Sources {
    /// Collects the jobs of the command line, and then those of each file.
    pub fn gather(&self) -> Result<Vec<Definition>> {
        let mut defaults = Vec::new();
        let is_chosen =
            |job: &Definition| self.only.is_empty() || self.only.contains(&job.section.name);
        let mut all = define(self.sections.clone(), &mut defaults);
        all.retain(is_chosen);
        for (index, path) in self.files.iter().enumerate() {
            let sections = file::read(path)?;
            for own in sections.iter().flat_map(|section| &section.settings) {
                let differs = |it: &&Setting| it.name == own.name && it.value != own.value;
                let overridden = defaults.iter().find(differs).filter(|_| !names_a_disk(own));
                if let Some(overridden) = overridden {
                    crate::log("note", &format!("{}: {own} overrides --{overridden}", own.origin));
                }
            }
            let mut jobs = define(sections, &mut defaults.clone());
            jobs.retain(is_chosen);
            jobs.iter().try_for_each(|job| refuse_other_disks(job, &defaults))?;
            jobs.iter_mut().take(1).for_each(|job| job.starts_a_file = index > 0);
            all.extend(jobs);
        }
        for name in &self.only {
            let exists = all.iter().any(|job| job.section.name == *name);
            ensure!(exists, "--section: no job is named {name}");
        }
        if all.is_empty() {
            let mut refusals = Refusals::default();
            Job::default().apply_all(&defaults, &mut refusals);
            refusals.finish()?;
            bail!("there is no job. Start one with --name=JOB, or [JOB] in a job file");
        }
        Ok(all)
    }
}

fn names_a_disk(setting: &Setting) -> bool {
    matches!(&*setting.name, "filename" | "directory")
}

/// Refuses a job file that names another disk than `--filename` does. The user means the disk on
/// the command line, and may not know about the other.
fn refuse_other_disks(job: &Definition, flags: &[Setting]) -> Result<()> {
    let settings = job.inherited[flags.len()..].iter().chain(&job.section.settings);
    for own in settings.filter(|setting| names_a_disk(setting)) {
        let mut given = flags.iter().filter(|flag| flag.name == own.name);
        if let Some(flag) = given.clone().next()
            && given.all(|flag| flag.value != own.value)
        {
            bail!(
                "{}: {own}: the command line has --{flag}, and job {} would use this as well or \
                 instead. Take out this line, or leave out the flag",
                own.origin,
                job.section.name
            );
        }
    }
    Ok(())
}

pub(super) fn define(sections: Vec<Section>, globals: &mut Vec<Setting>) -> Vec<Definition> {
    let mut jobs = Vec::new();
    for section in sections {
        if section.is_global() {
            globals.extend(section.settings);
        } else {
            jobs.push(Definition { section, inherited: globals.clone(), starts_a_file: false });
        }
    }
    jobs
}
