//! HTTP/2 frame by frame (RFC 9113), for what no library lets a test send or see.

use std::io;

use super::{Wire, soon};

const PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

#[derive(Debug)]
pub struct RawFrame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

impl RawFrame {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const PRIORITY: u8 = 2;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;

    pub const ACK: u8 = 1;
    pub const END_STREAM: u8 = 1;
    pub const END_HEADERS: u8 = 4;

    pub fn new(kind: u8, flags: u8, stream: u32, payload: impl Into<Vec<u8>>) -> RawFrame {
        let payload = payload.into();
        RawFrame {
            kind,
            flags,
            stream,
            payload,
        }
    }

    /// A whole head of short fields, each a literal that is not indexed.
    pub fn headers(stream: u32, flags: u8, fields: &[(&str, &str)]) -> RawFrame {
        let mut block = Vec::new();
        for (name, value) in fields {
            block.push(0);
            for text in [name, value] {
                assert!(text.len() < 127);
                block.push(text.len() as u8);
                block.extend(text.as_bytes());
            }
        }
        RawFrame::new(Self::HEADERS, flags | Self::END_HEADERS, stream, block)
    }

    /// The head of a request to `localhost`.
    pub fn request(
        stream: u32,
        flags: u8,
        method: &str,
        path: &str,
        more: &[(&str, &str)],
    ) -> RawFrame {
        let pseudo = [
            (":method", method),
            (":scheme", "http"),
            (":authority", "localhost"),
            (":path", path),
        ];
        RawFrame::headers(stream, flags, &[&pseudo, more].concat())
    }

    pub fn get(stream: u32, path: &str) -> RawFrame {
        RawFrame::request(stream, Self::END_STREAM, "GET", path, &[])
    }

    pub fn reset(stream: u32, reason: h2::Reason) -> RawFrame {
        RawFrame::new(Self::RST_STREAM, 0, stream, u32::from(reason).to_be_bytes())
    }

    pub fn go_away(last_stream: u32) -> RawFrame {
        RawFrame::new(
            Self::GOAWAY,
            0,
            0,
            [last_stream.to_be_bytes(), [0; 4]].concat(),
        )
    }

    /// The 32-bit number at this offset of the payload.
    pub fn number(&self, offset: usize) -> u32 {
        u32::from_be_bytes(self.payload[offset..offset + 4].try_into().unwrap())
    }

    pub fn encode(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_be_bytes();
        let (kind, stream) = ([self.kind, self.flags], self.stream.to_be_bytes());
        [&length[1..], &kind, &stream, &self.payload].concat()
    }
}

impl Wire {
    /// Begins HTTP/2 as a client, and gives the peer's settings.
    pub async fn greet_http2_server(&mut self) -> RawFrame {
        self.send(PREFACE).await;
        self.exchange_settings().await
    }

    /// Begins HTTP/2 as a client with the largest windows, and asks for all of `streams`.
    pub async fn flood_http2(&mut self, streams: impl Iterator<Item = RawFrame>) -> io::Result<()> {
        const LARGEST: u32 = u32::MAX >> 1;
        let initial_window = [&[0, 4][..], &LARGEST.to_be_bytes()].concat();
        let windows = [
            RawFrame::new(RawFrame::SETTINGS, 0, 0, initial_window),
            RawFrame::new(
                RawFrame::WINDOW_UPDATE,
                0,
                0,
                (LARGEST - 65_535).to_be_bytes(),
            ),
        ];
        let frames = windows
            .into_iter()
            .chain(streams)
            .flat_map(|it| it.encode());
        soon(self.offer(Vec::from_iter(PREFACE.bytes().chain(frames)))).await
    }

    /// Begins HTTP/2 as a server.
    pub async fn greet_http2_client(&mut self) {
        self.expect(PREFACE).await;
        self.exchange_settings().await;
    }

    async fn exchange_settings(&mut self) -> RawFrame {
        self.send_frame(RawFrame::new(RawFrame::SETTINGS, 0, 0, []))
            .await;
        let theirs = self.frame_of(RawFrame::SETTINGS).await;
        self.send_frame(RawFrame::new(RawFrame::SETTINGS, RawFrame::ACK, 0, []))
            .await;
        theirs
    }

    pub async fn send_frame(&mut self, frame: RawFrame) {
        self.send(frame.encode()).await;
    }

    pub async fn frame(&mut self) -> RawFrame {
        let head = self.read(9).await;
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        let stream = u32::from_be_bytes(head[5..].try_into().unwrap());
        RawFrame::new(head[3], head[4], stream, self.read(length as usize).await)
    }

    /// Skips to the next frame of this kind.
    pub async fn frame_of(&mut self, kind: u8) -> RawFrame {
        loop {
            let frame = self.frame().await;
            if frame.kind == kind {
                return frame;
            }
        }
    }
}
