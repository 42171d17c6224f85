//! A client and a server on loopback, each in a process of its own.

use std::net::TcpListener;
use std::time::Duration;
use std::{fs, thread};

use burn::prelude::*;
use burn::server::{RemoteServer, WebSocketTransport};
use burn::tensor::DType;
use burn_tile::ops::table::{self, Door, Noise, SMALL};
use burn_tile::ops::{self, Activation, remote};
use burn_tile_examples::devices;
use burn_tile_examples::gpt::fused::FusedGpt;

use crate::learning;
use crate::process::{Cache, FORCED, as_child};
use crate::reference::Host;
use crate::support::calls_on_tiles;
use crate::training::{STEPS, assert_same_curve, losses, small_gpt};
use crate::twin::assert_close;

/// The two share a folder, in which each leaves a file for the other.
fn wait_for(file: &str) -> String {
    loop {
        match fs::read_to_string(file) {
            Ok(text) if !text.is_empty() => return text,
            _ => thread::sleep(Duration::from_millis(20)),
        }
    }
}

/// `client` gets the device's name. `afterwards` runs in the server.
pub fn on_loopback(has_handlers: bool, client: impl FnOnce(String), afterwards: impl FnOnce()) {
    as_child(|role| {
        burn_tile::install().unwrap();
        if role == "client" {
            client(wait_for("address"));
            return String::new();
        }
        let server = RemoteServer::new([Device::default()]);
        let server = if has_handlers { server.with_custom_ops(remote::handlers()) } else { server };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        fs::write("address", format!("ws://{}", listener.local_addr().unwrap())).unwrap();
        thread::spawn(move || server.serve(WebSocketTransport::from_listener(listener)).unwrap());
        wait_for("done");
        afterwards();
        String::new()
    });
    let (cache, named) = (Cache::new(), || thread::Builder::new().name(thread::current().name().unwrap().into()));
    thread::scope(|scope| {
        named().spawn_scoped(scope, || cache.run("server", FORCED)).unwrap();
        let client = named().spawn_scoped(scope, || cache.run("client", FORCED)).unwrap().join();
        fs::write(cache.path().join("done"), "yes").unwrap();
        assert!(client.is_ok());
    });
}

pub fn open(name: String) -> Device {
    devices::open(&[name]).unwrap().remove(0)
}

#[test]
fn stock_and_fused_models_train_on_the_servers_tile_kernels() {
    let client = |name| {
        let ((config, weights), device, host) = (small_gpt(), open(name).autodiff(), Device::flex().autodiff());
        let stock = |device| config.init(device).load_record(weights.clone());
        let expected = losses(stock(&host), &host);
        assert_same_curve(&losses(stock(&device), &device), &expected);
        remote::attach(&device).unwrap();
        assert_same_curve(
            &losses(FusedGpt::from(config.init(&device)).load_record(weights.clone()), &device),
            &expected,
        );
        assert!(burn_tile::report().rows().is_empty(), "{}", burn_tile::report());

        let (device, x, w) = (device.without_autodiff(), Host::integers([3, 50], 1), Host::integers([50, 40], 2));
        let ([left, right], product) = ([&x, &w].map(|it| it.upload_as(DType::F32, &device)), x.matmul(&w));
        let packed = ops::packed_linear(left.clone(), &ops::pack(right.clone()), None, Activation::Identity).unwrap();
        product.map(|_, it| 2.0 * it).assert_is(ops::matmul_accumulate(packed, left, right).unwrap());
        crate::attention::cache::assert_decodes_ragged_prompts(&device);
    };
    on_loopback(true, client, || {
        assert!(calls_on_tiles("matmul") > 2 * STEPS * 7 * 3);
        assert_eq!(calls_on_tiles("attention-key-gradients"), STEPS);
        assert_eq!(["layer-norm", "cross-entropy-mean", "packed-matmul"].map(calls_on_tiles), [6 * STEPS, STEPS, 1]);
    });
}

#[test]
fn every_custom_op_runs_on_the_servers_tile_kernels() {
    // A server has no code for a user's own kernel.
    let samples = || table::small(Door::Custom).filter(|it| it.kernel != "weighted-gram");
    let client = |name| {
        let device = open(name);
        remote::attach(&device).unwrap();
        for sample in samples() {
            let [actual, expected] = [&device, &Device::flex()].map(|device| {
                Vec::from_iter(Noise::run(device, |it| (sample.call)(it, SMALL)).unwrap().into_iter().map(Host::read))
            });
            assert_close(sample.text, &actual, &expected, DType::F32);
        }
        // The client reports each op that it composes from Burn's operations instead of sending it.
        assert!(burn_tile::report().rows().iter().all(|row| row.device.contains("Flex")), "{}", burn_tile::report());
    };
    on_loopback(true, client, || {
        for kernel in samples().map(|it| it.kernel).filter(|it| !it.is_empty()) {
            let least = samples().filter(|it| it.kernel == kernel).count();
            assert!(calls_on_tiles(kernel) >= least, "{kernel}: {}", burn_tile::report());
        }
    });
}

#[test]
fn a_local_and_a_remote_device_train_one_model() {
    let ran_here = || {
        assert!(calls_on_tiles("matmul") + 3 * calls_on_tiles("matmul-group") >= 4 * 9 * 3, "{}", burn_tile::report())
    };
    let client = |name| {
        let (config, weights) = small_gpt();
        let fit = |devices: [Device; 2], folder| {
            let devices = devices.map(Device::autodiff);
            learning::fit(config.init(&devices[0]).load_record(weights.clone()), &devices, (folder, 1), |it| it)
        };
        assert_same_curve(
            &fit([Device::default(), open(name)], "tiles"),
            &fit([Device::flex(), Device::flex()], "host"),
        );
        ran_here();
    };
    on_loopback(false, client, ran_here);
}

#[test]
fn a_server_without_handlers_gets_burns_operations_or_is_named() {
    let client = |name| {
        let (device, x) = (open(name), Host::integers([4, 64], 1));
        let [left, right] = [&x, &x.transposed()].map(|it| it.upload_as(DType::F32, &device));
        x.matmul(&x.transposed()).assert_is(ops::matmul(left, right));
        assert_eq!(burn_tile::report().rows()[0].reason, Some(burn_tile::Reason::NotAttached));
        assert!(remote::attach(&device).unwrap_err().to_string().contains("must register"));
        assert!(remote::attach(&Device::flex()).unwrap_err().to_string().contains("is not a remote device"));
    };
    on_loopback(false, client, || assert_eq!(calls_on_tiles("matmul"), 1));
}

#[test]
fn a_bad_device_name_is_explained() {
    for (name, cause) in [("abacus", "this build has"), ("flex#1", "this machine has 1"), ("flex#x", "not a number")] {
        let message = format!("{:#}", devices::open(&[name.into()]).unwrap_err());
        assert!(message.contains(name) && message.contains(cause), "{message}");
    }
}
