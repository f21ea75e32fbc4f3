//! The stream adapters, judged by a cursor on an array.

use std::io::{Cursor, ErrorKind, Read, Seek, SeekFrom, Write};
use std::pin::pin;
use std::task::{Context, Waker};

use farblock::blocking;
use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use crate::model::range;
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, assert_same, connect, noise, options};

#[tokio::test]
async fn both_streams_behave_as_a_cursor_on_an_array() {
    const SIZE: usize = 4 * MIB;
    let drives = [1, 2].map(|id| Drive::new(id, SIZE, 512));
    let target = Target::serving(&[(NQN, &[&drives[0], &drives[1]])]);
    let disk = connect(&target.url(1), &options());
    let mut asynchronous = disk.stream();
    let mut blocking = blocking::Namespace::from(disk.sibling(2).unwrap()).stream();
    let mut model = Cursor::new(vec![0; SIZE].into_boxed_slice());
    let mut rng = Rng::with_seed(5);
    for step in 0..400 {
        let (offset, length) = range(&mut rng, SIZE);
        match rng.u8(..3) {
            0 => {
                let step = offset as i64 - 5000;
                let to = [
                    SeekFrom::Start(offset as u64),
                    SeekFrom::End(-step),
                    SeekFrom::Current(-step),
                ];
                let to = to[rng.usize(..3)];
                let expected = Seek::seek(&mut model, to).ok();
                assert_eq!(asynchronous.seek(to).await.ok(), expected);
                assert_eq!(blocking.seek(to).ok(), expected);
            }
            1 => {
                let data = noise(step, length);
                let fits = Write::write_all(&mut model, &data).map_err(|_| ErrorKind::StorageFull);
                assert_eq!(asynchronous.write_all(&data).await.map_err(|error| error.kind()), fits);
                assert_eq!(blocking.write_all(&data).map_err(|error| error.kind()), fits);
            }
            _ => {
                let [mut expected, mut a, mut b] = [(); 3].map(|()| Vec::new());
                Read::read_to_end(&mut Read::take(&mut model, length as u64), &mut expected)
                    .unwrap();
                (&mut asynchronous).take(length as u64).read_to_end(&mut a).await.unwrap();
                (&mut blocking).take(length as u64).read_to_end(&mut b).unwrap();
                assert_same(&a, &expected);
                assert_same(&b, &expected);
            }
        }
    }
    asynchronous.shutdown().await.unwrap();
    drives.iter().for_each(|drive| assert_same(&drive.contents(), model.get_ref()));
}

#[tokio::test]
async fn a_read_that_is_given_up_loses_no_byte_and_leaves_none_behind() {
    let target = Target::new();
    let relay = Relay::to(&target);
    let disk = connect(&relay.url(1), &options());
    disk.write_at(0, "0123456789").await.unwrap();
    let mut stream = disk.stream();
    let give_up_a_read = |stream: &mut farblock::Stream| {
        relay.cut();
        let mut buffer = [0; 8];
        let poll = pin!(stream.read(&mut buffer)).poll(&mut Context::from_waker(Waker::noop()));
        assert!(poll.is_pending());
        relay.lead_to(&target);
    };
    give_up_a_read(&mut stream);
    assert_eq!([stream.read_u8().await.unwrap(), stream.read_u8().await.unwrap()], *b"01");
    give_up_a_read(&mut stream);
    stream.seek(SeekFrom::Start(7)).await.unwrap();
    assert_eq!(stream.read_u8().await.unwrap(), b'7');
}

#[tokio::test]
async fn a_write_that_fails_late_fails_the_flush() {
    let target = Target::new();
    let relay = Relay::to(&target);
    let disk = connect(&relay.url(1), &options());
    let mut stream = disk.stream();
    relay.cut();
    stream.write_all(b"held").await.unwrap();
    disk.close();
    let error = stream.flush().await.unwrap_err();
    assert!(matches!(error.downcast(), Ok(farblock::Error::Closed)));
}
