//! What dnsmasq cannot be made to do: fail for one address family, or have a hosts file before it.

use hickory_resolver::proto::op::{Message, ResponseCode};
use tokio::net::UdpSocket;

use super::*;

/// A server that answers A with 192.0.2.1, and AAAA with no record and this code.
async fn resolver(aaaa: ResponseCode) -> Resolver {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let mut datagram = [0; 1500];
        while let Ok((length, peer)) = socket.recv_from(&mut datagram).await {
            let mut message = Message::from_vec(&datagram[..length])
                .unwrap()
                .into_response();
            let query = message.queries[0].clone();
            if query.query_type() == RecordType::A {
                let data = RData::from(IpAddr::from([192, 0, 2, 1]));
                message.add_answer(Record::from_rdata(query.name().clone(), 86_400, data));
            } else {
                message.metadata.response_code = aaaa;
            }
            socket
                .send_to(&message.to_vec().unwrap(), peer)
                .await
                .unwrap();
        }
    });
    Resolver::new(vec![address])
}

async fn look_up(resolver: &Resolver, known: &str) -> (Vec<String>, Duration) {
    let known = [Endpoint {
        address: known.parse().unwrap(),
        service: None,
    }];
    let Answer { endpoints, ttl } = resolver.host("app.test", 80, &known).await.unwrap();
    (
        endpoints.iter().map(|it| it.address.to_string()).collect(),
        ttl,
    )
}

#[tokio::test]
async fn a_family_goes_when_it_has_no_records_but_not_when_its_lookup_fails() {
    let known = "[2001:db8::1]:80";
    let (addresses, ttl) = look_up(&resolver(ResponseCode::ServFail).await, known).await;
    assert_eq!(addresses, ["192.0.2.1:80", known]);
    assert_eq!(ttl, MIN_TTL);
    let (addresses, ttl) = look_up(&resolver(ResponseCode::NoError).await, known).await;
    assert_eq!(addresses, ["192.0.2.1:80"]);
    assert_eq!(ttl, MAX_TTL);
}

#[tokio::test]
async fn the_hosts_file_has_the_last_word_for_both_families() {
    let resolver = resolver(ResponseCode::NoError).await;
    resolver.sources();
    {
        let mut sources = resolver.sources.borrow_mut();
        let hosts = &mut Rc::get_mut(sources.as_mut().unwrap()).unwrap().hosts;
        hosts
            .read_hosts_conf(&b"2001:db8::7 App.Test\r\n"[..])
            .unwrap();
    }
    assert_eq!(
        look_up(&resolver, "192.0.2.9:80").await.0,
        ["[2001:db8::7]:80"]
    );
}
