//! Gives a subsystem a new volume of 10 GiB, in a file.
//!
//! `cargo run -p farblock-target-api --example add_volume -- SOCKET NQN FILE`

use std::error::Error;

use farblock_target_api::{Action, Client, ClientError, ErrorCode};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [socket, nqn, file] = &arguments[..] else { return Err("give SOCKET NQN FILE".into()) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let client = Client::new(socket);

    let keys = vec![("path".into(), file.as_str().into()), ("size".into(), "10G".into())];
    let change = Action::Append(nqn.parse()?, keys).into();
    match runtime.block_on(client.change(&change)) {
        Ok(outcome) => {
            let namespace = outcome.namespace.ok_or("the answer has no namespace")?;
            println!("namespace {} has {} bytes", namespace.id, namespace.size_bytes);
            Ok(())
        }
        Err(ClientError::Daemon(error)) if error.code == ErrorCode::NotFound => {
            let status = runtime.block_on(client.status())?;
            let names = Vec::from_iter(status.subsystems.into_iter().map(|it| it.nqn));
            Err(format!("give one of these subsystems: {}", names.join(", ")).into())
        }
        Err(error) => Err(error.into()),
    }
}
