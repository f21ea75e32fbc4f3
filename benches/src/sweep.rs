//! Repeats the jobs for each combination of some options' values.

use anyhow::{Result, bail};

use crate::job::{Definition, Job, Setting};

/// An option, and the values that it takes in turn.
pub type Axis = Vec<Setting>;

/// Parses `OPTION=A,B,...`.
pub fn axis(text: &str) -> Result<Axis> {
    let Some((name @ ("iodepth" | "bs" | "numjobs"), values)) = text.split_once('=') else {
        bail!("sweep over iodepth, bs or numjobs, as in --sweep=iodepth=1,4,16");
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
    let mut jobs = Vec::new();
    for point in points {
        for (index, definition) in definitions.iter().enumerate() {
            let mut job = Job::new(definition.clone(), point.clone())?;
            job.stonewall |= index == 0;
            job.group_reporting |= !point.is_empty();
            jobs.push(job);
        }
    }
    Ok(jobs)
}
