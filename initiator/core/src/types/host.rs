//! Who this machine is to a target.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt};

use super::error::Error;
use super::{Nqn, Uuid};

/// The first word of the saved identity, which gives its format.
const FORMAT: &str = "farblock-host-1";

/// A host's name, which targets let in or not, and its ID.
///
/// Linux refuses one ID under two names, so given one of the two, the other is derived from it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    nqn: Nqn,
    id: [u8; 16],
}

impl Host {
    /// A host with this name and ID.
    pub fn new(nqn: Nqn, id: [u8; 16]) -> Self {
        Self { nqn, id }
    }

    /// A host with this name. Its ID is the UUID in the name, or else a hash of the name.
    pub fn from_nqn(nqn: Nqn) -> Self {
        let named = nqn.as_str().split_once(":uuid:").and_then(|(_, id)| id.parse::<Uuid>().ok());
        let hashed = || Uuid::new_v5(&Uuid::NAMESPACE_URL, nqn.as_str().as_bytes());
        let id = named.filter(|id| !id.is_nil()).unwrap_or_else(hashed);
        Self::new(nqn, id.into_bytes())
    }

    /// A host with this ID, under the standard name for it.
    pub fn from_id(id: [u8; 16]) -> Self {
        Self::new(Nqn::from_uuid(Uuid::from_bytes(id)).expect("a UUID makes a legal name"), id)
    }

    /// The identity in `/etc/nvme/hostnqn` and `/etc/nvme/hostid`.
    ///
    /// Without them it is generated once and saved: in `/var/lib/farblock/host` for root, and in
    /// `$XDG_STATE_HOME/farblock/host` (by default under `~/.local/state`) for other users.
    pub fn of_this_machine() -> Result<Self, Error> {
        match Self::from_nvme_files(Path::new("/etc/nvme"))? {
            Some(host) => Ok(host),
            None => Self::from_state_folder(&state_folder()?),
        }
    }

    /// Its name.
    pub fn nqn(&self) -> &Nqn {
        &self.nqn
    }

    /// Its ID.
    pub fn id(&self) -> [u8; 16] {
        self.id
    }

    fn from_nvme_files(folder: &Path) -> Result<Option<Self>, Error> {
        let nqn = read::<Nqn>(&folder.join("hostnqn"))?;
        let id = read::<Uuid>(&folder.join("hostid"))?.map(Uuid::into_bytes);
        Ok(match (nqn, id) {
            (Some(nqn), Some(id)) => Some(Self::new(nqn, id)),
            (Some(nqn), None) => Some(Self::from_nqn(nqn)),
            (None, id) => id.map(Self::from_id),
        })
    }

    fn from_state_folder(folder: &Path) -> Result<Self, Error> {
        let path = folder.join("host");
        if !path.exists() {
            generate(folder, &path).map_err(|error| unusable(&path, error))?;
        }
        let text = fs::read_to_string(&path).map_err(|error| unusable(&path, error))?;
        let id = text.strip_prefix(FORMAT).and_then(|id| id.trim().parse::<Uuid>().ok());
        let id = id.ok_or_else(|| unusable(&path, "it is damaged, or from a newer version"))?;
        Ok(Self::from_id(id.into_bytes()))
    }
}

/// The value in a file, unless the file is missing or blank.
fn read<T: FromStr<Err: fmt::Display>>(path: &Path) -> Result<Option<T>, Error> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.map_err(|error| unusable(path, error))?,
    };
    let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
        return Err(unusable(path, "it is not text"));
    };
    let value = Some(text.trim()).filter(|it| !it.is_empty()).map(str::parse);
    value.transpose().map_err(|error| unusable(path, error))
}

/// Saves a new identity at `path`. A link never replaces a file, so racing processes agree.
fn generate(folder: &Path, path: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let id = Uuid::new_v4();
    let draft = folder.join(format!(".host-{id}"));
    let mut file = File::create_new(&draft)?;
    let linked = writeln!(file, "{FORMAT} {id}")
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(&draft)?;
    match linked {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => File::open(folder)?.sync_all(),
    }
}

fn state_folder() -> Result<PathBuf, Error> {
    if rustix::process::geteuid().is_root() {
        return Ok("/var/lib/farblock".into());
    }
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = chosen.or_else(|| Some(env::home_dir()?.join(".local/state")));
    let text = "there is no home folder to keep this host's identity in. Set XDG_STATE_HOME, or \
                give a host NQN";
    state.map(|state| state.join("farblock")).ok_or_else(|| Error::System(text.into()))
}

fn unusable(path: &Path, cause: impl fmt::Display) -> Error {
    let path = path.display();
    Error::System(format!(
        "cannot use {path} for this host's identity: {cause}. Mend that file, or give a host NQN"
    ))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const ID: &str = "6f1b1c1e-8a53-4c0f-9d6b-0123456789ab";

    #[test]
    fn either_file_alone_gives_the_same_standard_identity() {
        let nqn = format!("nqn.2014-08.org.nvmexpress:uuid:{ID}");
        let expected = Host::new(nqn.parse().unwrap(), ID.parse::<Uuid>().unwrap().into_bytes());
        for (name, text) in [("hostnqn", nqn.as_str()), ("hostid", ID)] {
            let folder = tempfile::tempdir().unwrap();
            assert_eq!(Host::from_nvme_files(folder.path()).unwrap(), None);
            fs::write(folder.path().join(name), format!("{text}\n")).unwrap();
            assert_eq!(Host::from_nvme_files(folder.path()).unwrap().as_ref(), Some(&expected));
        }
    }

    #[test]
    fn a_file_as_an_editor_saves_it_gives_the_same_identity() {
        let (folder, nqn) = (tempfile::tempdir().unwrap(), "nqn.2026-12.org.example:node1");
        let expected = Host::new(nqn.parse().unwrap(), ID.parse::<Uuid>().unwrap().into_bytes());
        let narrow = |text: String| text.into_bytes();
        let wide = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for encode in [narrow, wide] {
            for (name, text) in [("hostnqn", nqn), ("hostid", ID)] {
                fs::write(folder.path().join(name), encode(format!("\u{feff}{text} \r\n")))
                    .unwrap();
            }
            assert_eq!(Host::from_nvme_files(folder.path()).unwrap().as_ref(), Some(&expected));
        }
    }

    #[test]
    fn different_names_get_different_ids() {
        let [a, again, b] = ["a", "a", "b"].map(|name| Host::from_nqn(name.parse().unwrap()).id());
        assert_eq!(a, again);
        assert_ne!(a, b);
    }

    #[test]
    fn racing_first_runs_agree_on_one_identity() {
        let folder = tempfile::tempdir().unwrap();
        let hosts = thread::scope(|scope| {
            let racers =
                [(); 8].map(|()| scope.spawn(|| Host::from_state_folder(folder.path()).unwrap()));
            racers.map(|racer| racer.join().unwrap())
        });
        assert!(hosts.iter().all(|host| *host == hosts[0]));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_damaged_identity_is_named_and_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("host");
        fs::write(&path, "nonsense").unwrap();
        let message = Host::from_state_folder(folder.path()).unwrap_err().to_string();
        assert!(message.contains(path.to_str().unwrap()), "{message}");
        assert_eq!(fs::read_to_string(path).unwrap(), "nonsense");
    }
}
