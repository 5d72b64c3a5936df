//! A relay that counts bytes, and can cut a connection.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// A TCP relay to a server. Use its `host` in place of the server's.
pub struct CountingProxy {
    pub host: String,
    meter: Arc<Mutex<Meter>>,
}

/// Bytes to and from the server, headers included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub up: u64,
    pub down: u64,
}

#[derive(Default)]
struct Meter {
    traffic: Traffic,
    cut_at: Option<u64>,
}

impl CountingProxy {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            host: listener.local_addr().unwrap().to_string(),
            meter: Arc::default(),
        };

        let server = server.to_owned();
        let meter = proxy.meter.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&server) else {
                    continue;
                };
                relay(
                    client.try_clone().unwrap(),
                    server.try_clone().unwrap(),
                    meter.clone(),
                    |traffic| &mut traffic.up,
                );
                relay(server, client, meter.clone(), |traffic| &mut traffic.down);
            }
        });
        proxy
    }

    /// What has passed since the last call.
    pub fn take(&self) -> Traffic {
        std::mem::take(&mut self.meter.lock().unwrap().traffic)
    }

    /// Breaks the connection that takes the count, in either direction, past `bytes`.
    pub fn cut_once_after(&self, bytes: u64) {
        self.meter.lock().unwrap().cut_at = Some(bytes);
    }
}

/// Copies one direction of a connection, on a thread of its own.
fn relay(
    mut from: TcpStream,
    mut to: TcpStream,
    meter: Arc<Mutex<Meter>>,
    direction: fn(&mut Traffic) -> &mut u64,
) {
    let count_and_see_if_cut = move |length: usize| {
        let Meter { traffic, cut_at } = &mut *meter.lock().unwrap();
        *direction(traffic) += length as u64;
        cut_at.take_if(|limit| direction(traffic) > limit).is_some()
    };
    thread::spawn(move || {
        let _ = to.set_nodelay(true);
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if count_and_see_if_cut(length) || to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
        let _ = from.shutdown(Shutdown::Both);
    });
}
