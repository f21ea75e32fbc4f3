//! How users name a namespace: `ADDRESS[/NQN[/NSID]]`.

use std::fmt::{self, Write};
use std::str::FromStr;

use farblock_nvme::ALL_NAMESPACES;

use super::{Address, Nqn};

/// Where a namespace is: `ADDRESS/NQN/NSID`, of which the NQN and the NSID may be left out.
///
/// The NQN may be a short name, such as `db`: if no subsystem has that NQN, it stands for the one
/// whose NQN ends in `:db`. It is resolved once, when the connection is made.
///
/// A last segment of digits is the NSID. In the NQN, `/` is written `%2F` and `%` is written `%25`.
///
/// ```
/// let location: farblock::Location = "tcp://node1/nqn.2026-12.org.example:db/2".parse()?;
/// assert_eq!(location.address().port(), 4420);
/// assert_eq!(location.nsid(), Some(2));
/// # Ok::<(), farblock::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    address: Address,
    nqn: Option<Nqn>,
    nsid: Option<u32>,
}

/// Why some text is not a [`Location`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct LocationError(pub(crate) String);

impl Location {
    /// A location from its parts.
    pub fn new(address: Address, nqn: Option<Nqn>, nsid: Option<u32>) -> Self {
        Self { address, nqn, nsid }
    }

    /// The same address and ID, in another subsystem.
    pub fn with_nqn(&self, nqn: Nqn) -> Self {
        Self { nqn: Some(nqn), ..self.clone() }
    }

    /// The target.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The subsystem's NQN or short name, unless it was left out.
    pub fn nqn(&self) -> Option<&Nqn> {
        self.nqn.as_ref()
    }

    /// The namespace's ID, unless it was left out.
    pub fn nsid(&self) -> Option<u32> {
        self.nsid
    }
}

impl FromStr for Location {
    type Err = LocationError;

    fn from_str(text: &str) -> Result<Self, LocationError> {
        let bad = |reason: &str| LocationError(format!("{text:?} is not a namespace: {reason}"));
        let trimmed = text.trim();
        let host = trimmed.find("://").map_or(0, |scheme| scheme + "://".len());
        let path = trimmed[host..].find('/').map_or(trimmed.len(), |slash| host + slash);
        let (address, path) = trimmed.split_at(path);
        let address = Address::from_str(address).map_err(|why| LocationError(why.to_string()))?;

        let mut segments: Vec<_> = path.split_terminator('/').skip(1).collect();
        let nsid = segments.pop_if(|last| is_number(last)).map(|digits| {
            let id = digits.parse().ok().filter(|id| (1..ALL_NAMESPACES).contains(id));
            id.ok_or_else(|| bad("a namespace ID is a number from 1 to 4294967294"))
        });
        let nqn = match segments[..] {
            [] => None,
            [nqn] => {
                let nqn = decode(nqn).ok_or_else(|| bad("write a % in the NQN as %25"))?;
                Some(Nqn::from_str(&nqn).map_err(|why| bad(&why.to_string()))?)
            }
            _ => return Err(bad("the form is ADDRESS/NQN/NSID. Write a / in the NQN as %2F")),
        };
        Ok(Self { address, nqn, nsid: nsid.transpose()? })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.address.to_string();
        if let Some(nqn) = &self.nqn {
            text.push('/');
            let looks_like_an_id = is_number(nqn.as_str());
            for c in nqn.as_str().chars() {
                if looks_like_an_id || "/% ".contains(c) {
                    write!(text, "%{:02X}", u32::from(c))?;
                } else {
                    text.push(c);
                }
            }
        }
        if let Some(nsid) = self.nsid {
            write!(text, "/{nsid}")?;
        }
        f.pad(&text)
    }
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Undoes percent-encoding. A stray `%` is refused, so that no text has two readings.
fn decode(text: &str) -> Option<String> {
    let mut decoded = Vec::new();
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        decoded.push(if byte == b'%' { (digit()? * 16 + digit()?) as u8 } else { byte });
    }
    String::from_utf8(decoded).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_part_may_be_left_out() {
        for (text, address, nqn, nsid) in [
            ("tcp://a", "tcp://a:4420", None, None),
            ("tcp://a/", "tcp://a:4420", None, None),
            ("tcp://a/7", "tcp://a:4420", None, Some(7)),
            ("rdma://a:1/nqn.x:y/", "rdma://a:1", Some("nqn.x:y"), None),
            ("tcp://a/12/3", "tcp://a:4420", Some("12"), Some(3)),
            ("tcp://[fe80::1%25]/a%2fb%25/1", "tcp://[fe80::1%25]:4420", Some("a/b%"), Some(1)),
        ] {
            let nqn = nqn.map(|nqn| nqn.parse().unwrap());
            assert_eq!(text.parse(), Ok(Location::new(address.parse().unwrap(), nqn, nsid)));
        }
    }

    #[test]
    fn each_mistake_gets_its_remedy() {
        for (text, remedy) in [
            ("a/nqn/1", "rdma:// or tcp://"),
            ("/dev/nvme0n1", "rdma:// or tcp://"),
            ("tcp://a/nqn/0", "from 1 to"),
            ("tcp://a/nqn/4294967295", "from 1 to"),
            ("tcp://a/nqn/99999999999", "from 1 to"),
            ("tcp://a/nqn/x/1", "%2F"),
            ("tcp://a/nqn/one", "ADDRESS/NQN/NSID"),
            ("tcp://a/100%/1", "%25"),
            ("tcp://a//1", "empty"),
            ("tcp://a/a%00b", "control characters"),
        ] {
            let message = text.parse::<Location>().unwrap_err().to_string();
            assert!(message.contains(remedy), "{text}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        #[test]
        fn what_is_shown_reads_back_the_same(
            address in "(tcp|rdma)://([a-z]{1,5}|\\[::1\\]|\\[fe80::1%eth0\\])(:[1-9][0-9]{0,3})?",
            nqn in prop::option::of("[0-9]{1,3}|[a-f0-9/% :é]{1,12}|\\PC{1,20}"),
            nsid in prop::option::of(1..ALL_NAMESPACES),
        ) {
            let nqn = nqn.and_then(|nqn| nqn.parse().ok());
            let location = Location::new(address.parse().unwrap(), nqn, nsid);
            prop_assert_eq!(location.to_string().parse(), Ok(location));
        }

        #[test]
        fn any_text_is_refused_or_has_one_meaning(text in "(tcp://a/)?[a-f0-9/%: é\\[\\]]{0,12}") {
            if let Ok(location) = text.parse::<Location>() {
                prop_assert_eq!(location.to_string().parse(), Ok(location));
            }
        }
    }
}
