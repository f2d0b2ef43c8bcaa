// An HTTP server that stops without failing a request, even on a keep-alive connection.
// docs/draining.md explains the steps. It needs the node's address, status.hostIP, in HOST_IP.
package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	stopTimeout   = 28 * time.Second // Just under the pod's terminationGracePeriodSeconds.
	gateTimeout   = 20 * time.Second // A cloud's load balancer may need more, under a Local policy.
	fallbackSleep = 5 * time.Second // For when the gate cannot be asked.
	handshakeTime = 250 * time.Millisecond
)

func main() {
	var stopping atomic.Bool
	var open atomic.Int64
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if stopping.Load() {
				w.Header().Set("Connection", "close")
			}
			fmt.Fprintln(w, "hello")
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				open.Add(1)
			case http.StateClosed, http.StateHijacked:
				open.Add(-1)
			}
		},
		ReadHeaderTimeout: 10 * time.Second,
	}
	sigterm := make(chan os.Signal, 1)
	signal.Notify(sigterm, syscall.SIGTERM)
	listener, err := net.Listen("tcp", ":8080")
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, net.ErrClosed) {
			log.Fatal(err)
		}
	}()
	log.Print("listening")
	<-sigterm
	deadline := time.Now().Add(stopTimeout)

	// 1. End each connection with its next response. SetKeepAlivesEnabled(false) and Shutdown
	// would close the idle ones at once, while a request may be on its way.
	stopping.Store(true)

	// 2. Wait until no new connection can come, and accept those that were already on their way.
	if err := waitForGate(); err != nil {
		log.Printf("cannot ask the drain gate, so sleeping for %v: %v", fallbackSleep, err)
		time.Sleep(fallbackSleep)
	}
	time.Sleep(handshakeTime)
	listener.Close()

	// 3. Wait until each client has had its last response, or has closed its connection.
	for open.Load() > 0 && time.Now().Before(deadline) {
		time.Sleep(20 * time.Millisecond)
	}
	log.Printf("stopping with %d connections open", open.Load())
}

func waitForGate() error {
	// The default transport would send the request through HTTP_PROXY, from the wrong address.
	client := http.Client{Transport: &http.Transport{}, Timeout: gateTimeout + time.Second}
	gate := net.JoinHostPort(os.Getenv("HOST_IP"), "10266")
	response, err := client.Get(fmt.Sprintf("http://%s/drain?timeout=%v", gate, gateTimeout))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK && response.StatusCode != http.StatusGatewayTimeout {
		return fmt.Errorf("%s: %s", response.Status, body)
	}
	log.Printf("the drain gate answered %s", body)
	return nil
}
