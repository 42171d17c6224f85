//! A client and a server on loopback, each in a process of its own.

use std::net::TcpListener;
use std::time::Duration;
use std::{fs, thread};

use burn::prelude::*;
use burn::server::{RemoteServer, WebSocketTransport};
use burn::tensor::DType;
use burn_tile::ops::{self, Activation, remote};
use burn_tile_examples::devices;
use burn_tile_examples::gpt::fused::FusedGpt;

use crate::learning;
use crate::process::{Cache, FORCED, as_child};
use crate::reference::Host;
use crate::support::calls_on_tiles;
use crate::training::{STEPS, assert_same_curve, losses, small_gpt};
use crate::twin::{assert_close, evaluate, flat, noise};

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

/// A chain of the ops that the GPT does not call.
fn other_ops(leaves: &[Tensor<1>]) -> Tensor<1> {
    let (x, device) = (leaves[0].clone().reshape([16, 4]), leaves[0].device());
    let (weights, rows) = (x.clone().reshape([4, 4, 4]), x.clone().narrow(0, 0, 4));
    let (gamma, table) = (flat(x.clone().narrow(0, 0, 1)), x.clone().narrow(1, 0, 2).detach());
    let y = ops::rotary(x.clone(), table.clone(), table, ops::Pairing::Halves).unwrap();
    let y = ops::gated_linear(y, (rows.clone(), None), (rows, None), Activation::Silu).unwrap();
    let y = ops::grouped_matmul(y, weights.clone(), Tensor::from_data([3, 0, 9, 4], &device));
    let y = ops::batch_norm(y, gamma.clone(), gamma, 0.1).unwrap().output;
    let choices = (Tensor::<1, Int>::arange(0..16, &device) % 3).reshape([16, 1]);
    let y =
        ops::gated_experts(y, choices, x.narrow(1, 0, 1), [(); 3].map(|()| weights.clone()), Activation::Silu).unwrap();
    let y = ops::group_norm(y.reshape([16, 1, 4]), 1, None, 0.1).unwrap();
    let y = ops::varlen_attention(y.clone(), y.clone(), y, &[0, 5, 16], Default::default()).unwrap();
    flat(ops::varlen_mean(y.reshape([16, 4]), &[0, 5, 16]).unwrap())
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

        let [actual, expected] =
            [device.autodiff(), host].map(|it| evaluate(&other_ops, &[noise(64, DType::F32, 1)], DType::F32, &it));
        assert_close("the other ops", &actual, &expected, DType::F32);
    };
    on_loopback(true, client, || {
        assert!(calls_on_tiles("matmul") > 2 * STEPS * 7 * 3);
        assert_eq!(calls_on_tiles("attention-key-gradients"), STEPS + 1);
        assert_eq!(["layer-norm", "cross-entropy-mean", "packed-matmul"].map(calls_on_tiles), [6 * STEPS, STEPS, 1]);
        assert_eq!(
            ["rotary", "grouped-matmul", "batch-norm", "group-norm", "masked-mean"].map(calls_on_tiles),
            [1, 8, 1, 1, 1]
        );
    });
}

#[test]
fn a_local_and_a_remote_device_train_one_model() {
    let ran_here = || assert!(calls_on_tiles("matmul") >= 4 * 9 * 3, "{}", burn_tile::report());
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
