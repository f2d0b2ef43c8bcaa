// Command traffic is the workload of tests/cluster.
//
//	traffic serve            answers each connection to port 8080
//	traffic load [FLAGS]     opens connections and looks up a name, and never retries either
package main

import (
	"log"
	"os"
)

func main() {
	log.SetFlags(log.Ltime | log.Lmicroseconds)
	switch {
	case len(os.Args) == 2 && os.Args[1] == "serve":
		serve()
	case len(os.Args) > 2 && os.Args[1] == "load":
		load(os.Args[2:])
	default:
		log.Fatal("usage: traffic serve | traffic load [FLAGS] ADDRESS...")
	}
}
