//! What a client of another make could send to a server.

use burn::backend::{DispatchDevice, Remote};
use burn::prelude::*;
use burn::remote::CustomOpClient;
use burn::tensor::DType;
use burn_ir::{CustomOpIr, ScalarIr, TensorIr};

use crate::remote::{on_loopback, open};
use crate::support::calls_on_tiles;

/// Sends `text` with inputs of ones, and reads the one output.
fn send(device: &Device, text: &str, inputs: &[&[usize]], output: [usize; 2]) -> Result<Vec<f32>, String> {
    let DispatchDevice::Remote(remote) = device.as_dispatch() else { panic!("{device:?} is not remote") };
    let ones = |shape: &&[usize]| match **shape {
        [length] => Tensor::<1>::ones([length], device).try_into_primitive::<Remote>().unwrap().into_ir(),
        [rows, columns] => Tensor::<2>::ones([rows, columns], device).try_into_primitive::<Remote>().unwrap().into_ir(),
        _ => unreachable!(),
    };
    let (client, inputs) = (CustomOpClient::new(remote), inputs.iter().map(ones).collect::<Vec<_>>());
    let output = TensorIr::uninit(client.create_empty_handle(), output.into(), DType::F32);
    let padded = format!("{text:width$}", width = text.len().next_multiple_of(8));
    let words = padded.as_bytes().as_chunks().0.iter().map(|word| ScalarIr::UInt(u64::from_le_bytes(*word))).collect();
    let output = client.register(CustomOpIr::with_scalars("burn_tile::request", &inputs, &[output], words)).remove(0);
    let data = Tensor::<2>::from_primitive::<Remote>(output).try_into_data();
    data.map(|it| it.iter().collect()).map_err(|error| error.to_string())
}

#[test]
fn a_bad_request_gets_an_error_and_the_next_one_its_answer() {
    let client = |name| {
        let (device, forward) = (open(name), |op: &str| format!(r#"[{op},{{"Forward":{{"training":false}}}}]"#));
        let linear = forward(r#"{"op":"Linear","activation":"Identity"}"#);
        let norm = |epsilon: &str| {
            forward(&format!(r#"{{"op":"Normalise","kind":"Layer","adds":false,"epsilon":{epsilon}}}"#))
        };
        let layer: [&[usize]; 3] = [&[2, 3], &[3, 256], &[256]];
        let cases: [(String, &[&[usize]], &str); 10] = [
            (linear.clone(), &[&[2, 3], &[3, 256], &[4]], "the bias is not as long as the outputs"),
            (linear.clone(), &[&[2, 4], &[3, 256]], "the inner dimensions differ"),
            (linear.clone(), &[&[2, 3]], "weight is missing"),
            (linear.clone(), &[], "input is missing"),
            (linear.clone(), &[&[2, 3], &[3, 8]], "its outputs are"),
            (norm("null"), &[&[2, 256], &[256]], "cannot be read"),
            (norm("1e300"), &[&[2, 256], &[256]], "epsilon"),
            (forward(r#"{"op":"Softmax","dim":2,"log":false}"#), &[&[2, 256]], "has no dimension 2"),
            (forward(r#"{"op":"Attention"}"#), &layer, "cannot be read"),
            (String::new(), &layer, "cannot be read"),
        ];
        for (text, inputs, cause) in cases {
            let error = send(&device, &text, inputs, [2, 256]).expect_err(cause);
            assert!(error.contains("the server refused the request") && error.contains(cause), "{cause}: {error}");
            assert_eq!(send(&device, &linear, &layer, [2, 256]), Ok(vec![4.0; 512]));
        }
    };
    on_loopback(true, client, || assert_eq!(calls_on_tiles("matmul"), 10));
}
