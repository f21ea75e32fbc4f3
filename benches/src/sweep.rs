//! Repeats the jobs for each combination of some options' values.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use crate::job::{Definition, Job, Refusals, Setting};

const OPTIONS: [&str; 9] =
    ["iodepth", "bs", "numjobs", "rw", "rwmixread", "rwmixwrite", "rate", "rate_iops", "filename"];

/// An option, and the values that it takes in turn.
pub type Axis = Vec<Setting>;

/// Parses `OPTION=A,B,...`.
pub fn axis(text: &str) -> Result<Axis> {
    let Some((name, values)) = text.split_once('=').filter(|it| OPTIONS.contains(&it.0)) else {
        bail!("sweep over one of {}, as in --sweep=iodepth=1,4,16", OPTIONS.join(", "));
    };
    let setting = |value: &str| Setting {
        name: name.into(),
        value: Some(value.trim().into()),
        origin: "--sweep".into(),
    };
    Ok(values.split(',').map(setting).collect())
}

/// The jobs, in the order in which they run. The first axis changes fastest.
pub fn jobs(definitions: &[Definition], axes: &[Axis]) -> Result<Vec<Job>> {
    let points = axes.iter().fold(vec![vec![]], |points: Vec<Vec<Setting>>, settings| {
        let with = |setting: &Setting| {
            let setting = [setting.clone()];
            points.iter().map(move |point| [point.as_slice(), &setting].concat())
        };
        settings.iter().flat_map(with).collect()
    });
    let (mut jobs, mut refusals) = (Vec::new(), Refusals::default());
    for point in points {
        for (index, definition) in definitions.iter().enumerate() {
            if let Some(mut job) = refusals.note(Job::new(definition.clone(), point.clone())) {
                job.stonewall |= index == 0;
                job.group_reporting |= !point.is_empty();
                jobs.push(job);
            }
        }
    }
    refusals.finish()?;
    let mut earlier = HashSet::new();
    for Job { name, ending, .. } in &jobs {
        if let Some(awaited) = &ending.wait_for {
            ensure!(
                earlier.contains(awaited),
                "job {name}: wait_for: no earlier job is named {awaited}"
            );
        }
        earlier.insert(name);
    }
    Ok(jobs)
}
