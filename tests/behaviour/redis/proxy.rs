//! A network between an instance and its server, which can lose replies and hold back requests.

use std::{
    collections::VecDeque,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use super::Server;

pub(super) struct Proxy {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    traps: VecDeque<Trap>,
    held: Option<(TcpStream, Vec<u8>)>,
    releases_next: bool,
    is_closed: bool,
    is_cut: bool,
}

/// What befalls the next call of the script that has this text in it, such as a step's name.
#[derive(Clone, Copy)]
pub(super) enum Trap {
    /// It runs, and the connection then closes with no reply.
    DropReply(&'static str),
    /// It runs, and the connection then stays silent.
    Silence(&'static str),
    /// The connection closes, and the call reaches the server only when it is released.
    Hold(&'static str),
}

impl Proxy {
    pub(super) fn to(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let (state, port) = (Arc::clone(&proxy.state), server.port);
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !state.lock().unwrap().is_closed) {
                let (state, server) = (Arc::clone(&state), TcpStream::connect(("127.0.0.1", port)));
                thread::spawn(move || relay(client?, server?, &state));
            }
        });
        proxy
    }

    pub(super) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub(super) fn set(&self, trap: Trap) {
        self.state.lock().unwrap().traps.push_back(trap);
    }

    /// While the network is cut, a connection closes as soon as it is used.
    pub(super) fn set_cut(&self, is_cut: bool) {
        self.state.lock().unwrap().is_cut = is_cut;
    }

    pub(super) fn has_sprung(&self) -> bool {
        self.state.lock().unwrap().traps.is_empty()
    }

    pub(super) fn release(&self) {
        self.state.lock().unwrap().release();
    }

    /// Releases the call that is held just after the next one is trapped.
    pub(super) fn release_after(&self, trap: Trap) {
        self.state.lock().unwrap().releases_next = true;
        self.set(trap);
    }
}

impl State {
    /// Returns once the server has run the call that was held.
    fn release(&mut self) {
        let (mut server, call) = self.held.take().unwrap();
        server.write_all(&call).unwrap();
        assert!(server.read(&mut [0]).unwrap() > 0);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().is_closed = true;
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn relay(
    mut client: TcpStream,
    mut server: TcpStream,
    state: &Mutex<State>,
) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let back = Arc::new(Mutex::new(Some(client.try_clone()?)));
    let (mut replies, way_back) = (server.try_clone()?, Arc::clone(&back));
    thread::spawn(move || {
        let mut bytes = vec![0; 1 << 16];
        while let Ok(length @ 1..) = replies.read(&mut bytes) {
            way_back
                .lock()
                .unwrap()
                .iter_mut()
                .for_each(|client| _ = client.write_all(&bytes[..length]));
        }
    });

    let mut bytes = vec![0; 1 << 16];
    while let length @ 1.. = client.read(&mut bytes)? {
        let sent = &bytes[..length];
        let has = |word: &str| sent.windows(word.len()).any(|text| text == word.as_bytes());
        let mut state = state.lock().unwrap();
        if state.is_cut {
            client.shutdown(Shutdown::Both)?;
            break;
        }
        let trap = state.traps.pop_front_if(
            |&mut (Trap::DropReply(step) | Trap::Silence(step) | Trap::Hold(step))| {
                (has("EVALSHA") || has("FCALL")) && has(step)
            },
        );
        if trap.is_some() {
            *back.lock().unwrap() = None;
        }
        if let Some(Trap::Hold(_)) = trap {
            state.held = Some((TcpStream::connect(server.peer_addr()?)?, sent.to_vec()));
        } else {
            server.write_all(sent)?;
        }
        if trap.is_some() && std::mem::take(&mut state.releases_next) {
            state.release();
        }
        if let Some(Trap::DropReply(_) | Trap::Hold(_)) = trap {
            client.shutdown(Shutdown::Both)?;
        }
    }
    server.shutdown(Shutdown::Write)
}

/// Returns the URL of a way to `server` that adds `delay` to each round trip.
pub(super) fn far_from(server: &Server, delay: Duration) -> String {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.port);
    let url = format!("redis://{}", listener.local_addr().unwrap());
    thread::spawn(move || -> std::io::Result<()> {
        for client in listener.incoming() {
            let (mut client, mut server) = (client?, TcpStream::connect(("127.0.0.1", port))?);
            let (mut way_back, mut replies) = (client.try_clone()?, server.try_clone()?);
            client.set_nodelay(true)?;
            server.set_nodelay(true)?;
            let (sender, on_the_way) = mpsc::channel::<(Instant, Vec<u8>)>();
            thread::spawn(move || {
                let mut bytes = vec![0; 1 << 16];
                while let Ok(length @ 1..) = client.read(&mut bytes) {
                    _ = sender.send((Instant::now() + delay, bytes[..length].into()));
                }
            });
            thread::spawn(move || {
                for (due, bytes) in on_the_way {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    server.write_all(&bytes)?;
                }
                server.shutdown(Shutdown::Both)
            });
            thread::spawn(move || std::io::copy(&mut replies, &mut way_back));
        }
        Ok(())
    });
    url
}
