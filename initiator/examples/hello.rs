//! Writes a greeting at the start of a namespace, **over what is there**, and reads it back.
//!
//! `cargo run --example hello -- tcp://127.0.0.1`

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let location = std::env::args().nth(1).ok_or("name a scratch namespace to write to")?;
    let disk = farblock::Namespace::connect(&location).await?;
    disk.write_at(0, "hello from afar").await?;
    disk.flush().await?;
    println!("{:?}", disk.read_at(0, 15).await?);
    Ok(())
}
