//! The checks of the network path to a target: its name, the route to it, and a connection.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use farblock::{Address, Transport};
use farblock_fabric::host::{self, Connection, QueueSpec};
use farblock_fabric::io::{Event, Io};
use farblock_fabric::{
    ConnectOptions, ConnectionError, Endpoint, ReadBuffer, Source, Timestamp, interface_with,
};
use farblock_nvme::fabrics::ADMIN_QUEUE_DEPTH;
use farblock_nvme::tcp::Digests;

use super::hardware::{Interface, LinkLayer, Port};
use super::remedy::{Problem, Remedy, quoted};
use super::report::{Finding, Level, Report};
use super::route::{self, Route};
use super::system::{self, System};
use super::{paths, rdma};
use crate::flags;

/// The connect timeout of every other command.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Tries each address of the name in turn, as a connection does, and reports a failure if none
/// works. Returns the interface whose MTU the switches must match, if the path has one.
pub fn check<'a>(
    address: &Address,
    flags: &flags::Connection,
    system: &'a System,
    report: &mut Report,
) -> Option<&'a Interface> {
    let resolved = address.resolve().map_err(|error| report.add(Finding::fail("name", error)));
    let endpoints = resolved.ok()?;
    if address.host().parse::<IpAddr>().is_err() {
        let ips = Vec::from_iter(endpoints.iter().map(|it| it.socket.ip().to_string()));
        let message = format!("{} is {}", address.host(), ips.join(", "));
        report.add(Finding::new(Level::Ok, "name", message));
    }
    endpoints.iter().enumerate().find_map(|(index, &endpoint)| {
        let level = if index + 1 == endpoints.len() { Level::Fail } else { Level::Note };
        attempt(endpoint, (address.source(), flags), system, report)
            .map_err(|it| report.add(Finding { level, ..*it }))
            .ok()
    })?
}

/// The way by which a connection leaves this machine.
pub struct Exit<'a> {
    pub to: Endpoint,
    pub source: Option<Source>,
    pub route: io::Result<Route>,
    pub interface: Option<&'a Interface>,
}

impl<'a> Exit<'a> {
    pub fn towards(mut to: Endpoint, source: Option<&str>, system: &'a System) -> io::Result<Self> {
        let ip = to.socket.ip().to_canonical();
        let source = source.map(|name| Source::find(name, ip)).transpose()?;
        to.socket = source.map_or(to.socket, |it| it.complete(to.socket));
        // RDMA takes the device that has the source address. TCP goes where the routes say.
        let own = source
            .filter(|_| to.transport == Transport::Rdma)
            .and_then(|it| interface_with(it.address.ip()));
        let route =
            route::to(to.socket, source.map(|it| Source { interface: it.interface.or(own), ..it }));
        let interface = route.as_ref().ok().and_then(|route| {
            // The route to an address of this machine names loopback, whichever interface has it.
            let all = || system.hardware.interfaces.iter();
            let holder = all().find(|it| route.is_local && it.has(ip));
            holder.or_else(|| all().find(|it| it.index == route.interface))
        });
        Ok(Self { to, source, route, interface })
    }
}

fn attempt<'a>(
    to: Endpoint,
    (source, flags): (Option<&str>, &flags::Connection),
    system: &'a System,
    report: &mut Report,
) -> Result<Option<&'a Interface>, Box<Finding>> {
    let Exit { to, source, route, interface } =
        Exit::towards(to, source, system).map_err(|error| Finding::fail("source", error))?;
    let (ip, network) = (to.socket.ip().to_canonical(), flags.network());
    // A listener that requires TLS may hang up on plain text. The next check has the key.
    let connect = || match connect(to, ConnectOptions { source, network }) {
        Err(ConnectionError::Closed | ConnectionError::Violation(_)) if flags.has_tls() => Ok(()),
        outcome => outcome,
    };
    let failed = |check, (cause, remedy): Problem| Finding::fail(check, cause).remedy(remedy);
    let port = interface.and_then(|it| system.hardware.port_of(it));
    let rdma_port = port.filter(|_| to.transport == Transport::Rdma);
    let (passed, predicted) = match &route {
        Ok(route) => (
            Finding::new(Level::Ok, "route", describe(to.socket.ip(), route, interface, rdma_port)),
            interface.and_then(|it| predict_problem(to, route, it, system)),
        ),
        Err(error) => (
            Finding::new(Level::Note, "route", format!("the kernel does not say: {error}")),
            no_route(ip, error, system),
        ),
    };
    let is_port_down = rdma_port.is_some_and(|it| !it.is_active());
    match predicted {
        // Do not try: once a send has failed, Soft-RoCE never connects again.
        Some(problem) if is_port_down => return Err(failed("route", problem).into()),
        // Any other predicted problem is reported only if the connection fails.
        Some(problem) => {
            connect().map_err(|_| failed("route", problem))?;
            report.add(passed);
        }
        None => {
            report.add(passed);
            connect().map_err(|error| failed("connect", explain(to, &error, rdma_port, system)))?;
        }
    }
    report.add(Finding::new(Level::Ok, "connect", format!("{to} accepts NVMe connections")));
    report.add(paths::class(network, rdma_port));
    let is_infiniband = port.is_some_and(|it| it.layer == LinkLayer::InfiniBand);
    let leaves = route.is_ok_and(|route| !route.is_local);
    Ok(interface.filter(|_| leaves && !is_infiniband))
}

fn describe(ip: IpAddr, route: &Route, interface: Option<&Interface>, by: Option<&Port>) -> String {
    let name = interface.map_or(format!("interface {}", route.interface), |it| it.name.clone());
    let relation = if route.is_local { "this machine, on" } else { "reached by" };
    let mut text = format!("{ip} is {relation} {name}");
    text.extend(by.map(|port| format!(" ({})", port.name())));
    if !route.is_local {
        text.extend(route.source.map(|source| format!(", from {source}")));
        text.extend(route.gateway.map(|gateway| format!(", through {gateway}")));
        text.extend(interface.map(|it| format!(", with MTU {}", it.mtu)));
    }
    text
}

/// Explains a failed route lookup. `None` if the error is not about routes.
fn no_route(ip: IpAddr, error: &io::Error, system: &System) -> Option<Problem> {
    // Prohibit and blackhole routes give the last two.
    let answers = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL];
    answers.contains(&error.raw_os_error()?).then_some(())?;
    let cause = format!("there is no route to {ip}");
    let mut interfaces = system.hardware.interfaces.iter();
    if let Some(Interface { name, .. }) = interfaces.find(|it| !it.is_up && it.has_in_subnet(ip)) {
        return Some((format!("{cause}, since {name} is down"), system.bring_up(name)));
    }
    let remedy = system.as_root(&[&format!("ip route replace {ip} via GATEWAY")]);
    let advice = "Give an interface an address in its subnet, or name a router:";
    Some((cause, remedy.with_advice(advice)))
}

/// Why the route is unlikely to carry a connection.
fn predict_problem(
    to: Endpoint,
    route: &Route,
    interface: &Interface,
    system: &System,
) -> Option<Problem> {
    let (name, ip) = (&interface.name, to.socket.ip());
    let because = |(cause, remedy)| (format!("{ip} is reached by {name}, but {cause}"), remedy);
    if to.transport == Transport::Rdma {
        let Some(port) = system.hardware.port_of(interface) else {
            let remedy = missing_device_remedy(interface, system);
            return Some(because(("that has no RDMA device".into(), remedy)));
        };
        if let Some((cause, remedy)) = rdma::problem(system, port) {
            return Some(because((format!("{} cannot be used: {cause}", port.name()), remedy)));
        }
    }
    (!route.is_local && !interface.has_carrier)
        .then(|| because(("that has no link".into(), rdma::check_cable())))
}

fn missing_device_remedy(interface: &Interface, system: &System) -> Remedy {
    let hardware = &system.hardware;
    let names = hardware.ports.iter().flat_map(|port| hardware.interfaces_of(port));
    let names = Vec::from_iter(names.map(|it| it.name.as_str())).join(" or ");
    if !names.is_empty() {
        return Remedy::advice(format!("Give the target's address on the network of {names}."));
    }
    if interface.addresses.iter().any(|(ip, _)| ip.is_loopback()) {
        return Remedy::advice("Use a tcp:// address, or the address of an RDMA interface.");
    }
    if let Some(remedy) = rdma::load_driver(system) {
        return remedy;
    }
    if system.lacks_module("rdma_rxe") {
        return Remedy::advice("Use a tcp:// address.");
    }
    let add = add_soft_roce(&format!("rxe_{}", interface.name), &interface.name);
    let advice = "Use a tcp:// address. Or for a trial, add Soft-RoCE, which is slow:";
    system.as_root(&["modprobe rdma_rxe", &add]).with_advice(advice)
}

fn add_soft_roce(device: &str, interface: &str) -> String {
    format!("rdma link add {} type rxe netdev {}", quoted(device), quoted(interface))
}

/// Explains a failed connection. One over RDMA went `by` that port.
fn explain(to: Endpoint, error: &ConnectionError, by: Option<&Port>, system: &System) -> Problem {
    let (ip, port) = (to.socket.ip(), to.socket.port());
    let between = match by.map(|port| port.layer) {
        Some(LinkLayer::InfiniBand) => "both ports are in one partition".into(),
        Some(LinkLayer::Roce) => "firewalls pass RoCE's UDP port 4791".into(),
        _ => format!("firewalls pass TCP port {port}"),
    };
    let (cause, advice) = match error {
        ConnectionError::Refused => {
            let flag = format!("--listen {}", quoted(to));
            let advice = format!("On the target, see `farblockd status`, or start it with {flag}.");
            (format!("nothing listens at {to}"), advice)
        }
        ConnectionError::Io(error)
            if error.kind() == ErrorKind::OutOfMemory && system.memlock_bytes.is_some() =>
        {
            return ("the memlock limit leaves no room for buffers".into(), system.raise_memlock());
        }
        ConnectionError::Io(error) if error.kind() == ErrorKind::TimedOut => {
            let advice = format!("Check that the target runs, and that {between}.");
            let remedy = match by.and_then(|port| recreate_soft_roce(port, system)) {
                Some(recreate) => recreate.with_advice(format!(
                    "{advice} If `rdma res show qp` has Soft-RoCE's GSI in state ERR, \
                     stop its users and:"
                )),
                None => Remedy::advice(advice),
            };
            return (format!("{to} does not answer"), remedy);
        }
        ConnectionError::Io(error) => {
            (format!("{to}: {error}"), format!("Check that {ip} is up, and that {between}."))
        }
        ConnectionError::Rejected(_) => {
            (format!("{to}: {error}"), "The target's log may say more.".into())
        }
        _ => (
            format!("{to} does not answer as an NVMe target: {error}"),
            "Check the port. The target's log may say more.".into(),
        ),
    };
    (cause, Remedy::advice(advice))
}

/// How to recreate a Soft-RoCE device, which never connects again once its link has been down.
fn recreate_soft_roce(port: &Port, system: &System) -> Option<Remedy> {
    let parent = port.parent.as_ref().filter(|_| port.layer == LinkLayer::Roce)?;
    let delete = format!("rdma link delete {}", quoted(&port.device));
    Some(system.as_root(&[&delete, &add_soft_roce(&port.device, parent)]))
}

/// Sets up the transport of an admin queue, and closes it without sending a command.
fn connect(to: Endpoint, options: ConnectOptions) -> Result<(), ConnectionError> {
    let mut io = system::reactor()?;
    let spec = QueueSpec {
        queue_id: 0,
        controller_id: 0,
        depth: ADMIN_QUEUE_DEPTH,
        in_capsule_bytes: 0,
        digests: Digests::new(),
        options,
    };
    let mut connection = Connection::connect(&mut io, to, spec, None, 0)?;
    let (mut read_buffer, mut events) = (ReadBuffer::default(), VecDeque::new());
    let deadline = Timestamp::now() + CONNECT_TIMEOUT;
    let outcome = loop {
        let has_more = connection.poll(&mut io, &mut read_buffer, &mut events);
        match events.pop_front() {
            Some(host::HostEvent::Ready) => break Ok(()),
            Some(host::HostEvent::Failed(error)) => break Err(error),
            _ if Timestamp::now() >= deadline => {
                break Err(io::Error::from(ErrorKind::TimedOut).into());
            }
            _ => io.poll(if has_more { Timestamp::default() } else { deadline }),
        }
        while let Some(event) = io.event() {
            if let Event::Connection(_, event) = event {
                connection.handle(&mut io, event, &mut events);
            }
        }
    };
    connection.close(&mut io, &mut events);
    io.poll(Timestamp::default());
    outcome
}
