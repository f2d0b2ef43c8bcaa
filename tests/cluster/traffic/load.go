package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// Long, because the nodes are emulated.
	timeout = 10 * time.Second
	longest = 30 * time.Minute
	// A query for the A record of kubernetes.default.svc.cluster.local.
	query = "\x00\x01\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00" +
		"\x0akubernetes\x07default\x03svc\x07cluster\x05local\x00\x00\x01\x00\x01"
)

var apiServiceIP = []byte{10, 96, 0, 1}

// An attempt has failed if its handshake did. It is broken if a pod had accepted it and gave no answer.
var attempts, failed, broken, lookups, lost atomic.Int64

// Logs each failure, and at the end prints the five counts.
func load(arguments []string) {
	flags := flag.NewFlagSet("load", flag.ExitOnError)
	rate := flags.Int("rate", 100, "connections a second, to the addresses in turn")
	burst := flags.Int("burst", 20, "how many begin together, which an emulated node handles far more cheaply")
	resolver := flags.String("dns", "", "the address of a DNS server, which gets 2 look-ups a second")
	file := flags.String("while", "", "a file to create; the load ends when it is removed")
	flags.Parse(arguments)
	if err := os.WriteFile(*file, nil, 0o644); err != nil {
		log.Fatal(err)
	}

	var stopped atomic.Bool
	var running sync.WaitGroup
	start := time.Now()
	// Each action starts on schedule, so that a slow one does not lower the rate.
	repeat := func(rate, burst int, action func(int)) {
		defer running.Done()
		for turn := 0; !stopped.Load(); turn++ {
			running.Add(1)
			go func(turn int) {
				defer running.Done()
				action(turn)
			}(turn)
			due := (turn + 1) / burst * burst
			time.Sleep(time.Until(start.Add(time.Duration(due) * time.Second / time.Duration(rate))))
		}
	}
	running.Add(1)
	go repeat(*rate, *burst, func(turn int) { connect(flags.Arg(turn % flags.NArg())) })
	if *resolver != "" {
		running.Add(1)
		go repeat(2, 1, func(int) { lookUp(*resolver) })
	}
	for _, err := os.Stat(*file); err == nil; _, err = os.Stat(*file) {
		if time.Since(start) > longest {
			log.Fatalf("nothing has ended the load in %v", longest)
		}
		time.Sleep(time.Second)
	}
	stopped.Store(true)
	running.Wait()
	fmt.Println(attempts.Load(), failed.Load(), broken.Load(), lookups.Load(), lost.Load())
}

// The kernel decides whether a handshake has timed out. Go's own timer would also end one that had
// completed while this process was waiting for the emulated core.
func limitHandshake(_, _ string, socket syscall.RawConn) error {
	const userTimeout = 18 // TCP_USER_TIMEOUT
	return socket.Control(func(fd uintptr) {
		check(syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, userTimeout, int(timeout.Milliseconds())))
	})
}

func connect(address string) {
	attempts.Add(1)
	connection, err := (&net.Dialer{Control: limitHandshake, KeepAlive: -1}).Dial("tcp", address)
	// A reset during the handshake is ECONNREFUSED, so ECONNRESET means one just after it.
	if err != nil && !errors.Is(err, syscall.ECONNRESET) {
		failed.Add(1)
		log.Print("failed: ", err)
		return
	}
	if err == nil {
		var reply []byte
		if reply, err = receive(connection); err == nil && string(reply) != answer {
			err = fmt.Errorf("%s answered %q", address, reply)
		}
	}
	if err != nil {
		broken.Add(1)
		log.Print("broken: ", err)
	}
}

func lookUp(resolver string) {
	lookups.Add(1)
	connection, err := net.Dial("udp", resolver)
	if err == nil {
		_, err = io.WriteString(connection, query)
	}
	if err == nil {
		var reply []byte
		if reply, err = receive(connection); err == nil && !bytes.HasSuffix(reply, apiServiceIP) {
			err = fmt.Errorf("%s answered %q", resolver, reply)
		}
	}
	if err != nil {
		lost.Add(1)
		log.Print("lost: ", err)
	}
}

func receive(connection net.Conn) ([]byte, error) {
	defer connection.Close()
	connection.SetDeadline(time.Now().Add(timeout))
	reply := make([]byte, 512)
	length, err := connection.Read(reply)
	return reply[:length], err
}
