//! Where a target listens: `rdma://HOST[:PORT]` or `tcp://HOST[:PORT]`. A host may put `SOURCE@`
//! before that, to say which of its own addresses or interfaces it leaves by.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

/// How commands and data travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Transport {
    /// InfiniBand, RoCE or iWARP.
    Rdma,
    /// TCP.
    Tcp,
}

/// An address as a user writes it. The host may be a name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    transport: Transport,
    source: Option<String>,
    host: String,
    port: u16,
}

/// An address whose host is an IP address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// The transport.
    pub transport: Transport,
    /// The IP address and port.
    pub socket: SocketAddr,
}

/// Why some text is not an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not an address: {reason}")]
pub struct AddressError {
    text: String,
    reason: &'static str,
}

impl Address {
    /// The port of an address that names none.
    pub const DEFAULT_PORT: u16 = 4420;

    /// The transport.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The name or IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The local IP address or interface from which a host connects, if one is named.
    pub fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    /// The same address, reached from this local IP address or interface.
    pub fn with_source(self, source: Option<&str>) -> Self {
        Self { source: source.map(str::to_owned), ..self }
    }

    /// Reads an address for a target's configuration, which has no source.
    pub fn of_target(text: &str) -> Result<Self, AddressError> {
        let reason = "only a host names a source. Leave out the @ and what is before it";
        let address = Some(text.parse::<Self>()?).filter(|it| it.source.is_none());
        address.ok_or_else(|| AddressError { text: text.to_owned(), reason })
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let bad = |reason| AddressError { text: text.to_owned(), reason };
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let transport = match scheme.to_ascii_lowercase().as_str() {
            "rdma" => Transport::Rdma,
            "tcp" => Transport::Tcp,
            _ => return Err(bad("start it with rdma:// or tcp://")),
        };
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let allowed = |c: char| c.is_alphanumeric() || "-._:%".contains(c);
        let (source, rest) = rest.split_once('@').map_or((None, rest), |it| (Some(it.0), it.1));
        let source = source.map(|it| it.trim_start_matches('[').trim_end_matches(']'));
        if source.is_some_and(|it| it.is_empty() || !it.chars().all(allowed)) {
            return Err(bad("give a local IP address or an interface before the @"));
        }
        let (host, port) = if let Some(rest) = rest.strip_prefix('[') {
            let (host, port) = rest.split_once(']').ok_or(bad("close the [ with a ]"))?;
            let ip = host.split_once('%').map_or(host, |(ip, _zone)| ip);
            if !matches!(ip.parse(), Ok(IpAddr::V6(_))) {
                return Err(bad("only an IPv6 address goes in brackets"));
            }
            (host, port)
        } else if rest.contains('/') {
            return Err(bad("give only the host and port here"));
        } else if rest.matches(':').count() > 1 {
            return Err(bad("put an IPv6 address in brackets, as in tcp://[::1]:4420"));
        } else {
            rest.split_at(rest.find(':').unwrap_or(rest.len()))
        };
        if host.is_empty() || !host.chars().all(allowed) {
            return Err(bad("give a host name or IP address after the ://"));
        }
        let port = match port {
            "" => Some(Self::DEFAULT_PORT),
            port => port.strip_prefix(':').and_then(|digits| digits.parse().ok()),
        };
        let port = port.ok_or(bad("the port must be a number up to 65535"))?;
        Ok(Self { transport, source: source.map(str::to_owned), host: host.to_owned(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { transport, source, host, port } = self;
        let enclosed = |it: &str| if it.contains(':') { format!("[{it}]") } else { it.to_owned() };
        let source = source.as_deref().map_or(String::new(), |it| enclosed(it) + "@");
        f.pad(&format!("{transport}://{source}{}:{port}", enclosed(host)))
    }
}

impl From<Endpoint> for Address {
    fn from(Endpoint { transport, socket }: Endpoint) -> Self {
        let host = match socket {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => socket.ip().to_string(),
        };
        Self { transport, source: None, host, port: socket.port() }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Address::from(*self).fmt(f)
    }
}
