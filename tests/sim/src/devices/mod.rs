//! The device files, which pass what is done to them on to the driver.
//!
//! The kernel's protocol is spoken directly: the FUSE crates don't do CUSE, and they drop the
//! ioctl's raw argument, which is all that a UVM call comes with.

mod cuse;
mod fuse;
mod wire;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use anyhow::Result;
use nix::errno::Errno;

use self::wire::{Channel, Request, opcode};
use crate::abi::Fields;
use crate::driver::{Caller, Ioctl, Node, Shared};
use crate::hardware::Card;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Devices {
    /// Regular files in a mount under the driver root.
    Fuse,
    /// Character devices with NVIDIA's numbers, in `/dev` as well. For a virtual machine: there can
    /// be only one such simulation, and no real driver.
    Cuse,
}

struct DeviceFile {
    name: String,
    node: Node,
    /// Under major 195. UVM has a major of its own, which the kernel picks.
    minor: Option<u32>,
}

/// The threads that serve the files, until it is dropped.
#[derive(Default)]
pub struct Server {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    pub fn start(devices: Devices, dev: &Path, cards: &[Card], driver: &Shared) -> Result<Self> {
        let file = |name, node, minor| DeviceFile { name, node, minor };
        let mut files = vec![
            file("nvidiactl".into(), Node::Control, Some(255)),
            file("nvidia-uvm".into(), Node::Uvm, None),
        ];
        for (gpu, Card { minor, .. }) in cards
            .iter()
            .enumerate()
            .filter(|(_, card)| card.is_listed())
        {
            files.push(file(format!("nvidia{minor}"), Node::Gpu(gpu), Some(*minor)));
        }
        let mut server = Self::default();
        match devices {
            Devices::Fuse => {
                let channel = fuse::mount(dev)?;
                server.serve(channel, driver, move |request| fuse::look(&files, request));
            }
            Devices::Cuse => {
                for file in files {
                    let channel = cuse::create(&file, dev)?;
                    server.serve(channel, driver, move |_| Found::Node(file.node));
                }
            }
        }
        Ok(server)
    }

    fn serve(
        &mut self,
        channel: Channel,
        driver: &Shared,
        look: impl Fn(&Request) -> Found + Send + 'static,
    ) {
        let (stop, driver) = (self.stop.clone(), driver.clone());
        self.threads.push(std::thread::spawn(move || {
            let mut buffer = wire::buffer();
            while !stop.load(Ordering::Relaxed) {
                match channel.receive(&mut buffer) {
                    Ok(Some(request)) => answer(&channel, &request, &driver, &look),
                    Ok(None) => {}
                    Err(_) => break, // unmounted
                }
            }
        }));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// What FUSE or CUSE makes of a request that is not about an open file.
enum Found {
    Node(Node),
    Reply(Result<Vec<u8>, Errno>),
}

fn answer(channel: &Channel, request: &Request, driver: &Shared, look: impl Fn(&Request) -> Found) {
    let &Request {
        unique,
        body,
        thread,
        ..
    } = request;
    let reply = match request.opcode {
        opcode::FORGET | opcode::BATCH_FORGET | opcode::INTERRUPT => return,
        opcode::IOCTL => return ioctl(channel, request, driver),
        opcode::READ => driver.lock().read(body.at(0), body.at::<u32>(16) as usize),
        opcode::WRITE => {
            let bytes = &body[wire::WRITE_IN..];
            driver
                .lock()
                .write(body.at(0), bytes)
                .map(|()| wire::write_out(bytes.len()))
        }
        opcode::RELEASE => {
            driver.lock().close(body.at(0));
            Ok(Vec::new())
        }
        code => match look(request) {
            Found::Node(node) if code == opcode::OPEN => {
                Ok(wire::open_out(driver.lock().open(node, Caller(thread))))
            }
            Found::Node(_) => Err(Errno::ENOSYS),
            Found::Reply(reply) => reply,
        },
    };
    channel.reply(unique, reply);
}

fn ioctl(
    channel: &Channel,
    &Request {
        unique,
        body,
        thread,
        ..
    }: &Request,
    driver: &Shared,
) {
    let header: wire::IoctlIn = body.at(0);
    let mut call = Ioctl {
        file: header.file,
        caller: Caller(thread),
        request: header.request,
        address: header.argument,
        data: body[size_of_val(&header)..].to_vec(),
    };
    let answer = driver.lock().ioctl(&mut call);
    call.data.truncate(header.out_size as usize);
    let reply = Ok(wire::ioctl_out(answer.errno, &call.data));
    if answer.delay.is_zero() {
        return channel.reply(unique, reply);
    }
    // One caller's slow call must not hold up the others.
    let channel = channel.clone();
    std::thread::spawn(move || {
        std::thread::sleep(answer.delay);
        channel.reply(unique, reply);
    });
}
